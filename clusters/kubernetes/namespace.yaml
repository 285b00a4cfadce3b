# The resources that outlive a job. Deleting the namespace or the claim deletes the runs.
apiVersion: v1
kind: Namespace
metadata:
  name: lottery
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: store
  namespace: lottery
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ray-only
  namespace: lottery
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
    # KubeRay's operator polls the dashboard for the job's status.
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: ray-system}
      ports:
        - port: 8265
