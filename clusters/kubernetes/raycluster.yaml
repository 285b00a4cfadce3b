# A cluster to submit searches to, through a port-forward. README.md fills in the image.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: lottery
  namespace: lottery
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token, secretName: ray-token}
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 120}

  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams: {num-cpus: "0", num-gpus: "0"}
    template:
      metadata:
        annotations:
          cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
          karpenter.sh/do-not-disrupt: "true"
      spec:
        restartPolicy: Never
        securityContext: {runAsNonRoot: true, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
        affinity:
          nodeAffinity:
            requiredDuringSchedulingIgnoredDuringExecution:
              nodeSelectorTerms:
                # Not on spot nodes. NotIn also admits a node that lacks the label.
                - matchExpressions:
                    - {key: cloud.google.com/gke-spot, operator: NotIn, values: ["true"]}
                    - {key: cloud.google.com/gke-preemptible, operator: NotIn, values: ["true"]}
                    - {key: eks.amazonaws.com/capacityType, operator: NotIn, values: [SPOT]}
                    - {key: karpenter.sh/capacity-type, operator: NotIn, values: [spot]}
                    - key: kubernetes.azure.com/scalesetpriority
                      operator: NotIn
                      values: [spot]
        containers:
          - name: ray-head
            image: IMAGE
            env:
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              - {name: LOTTERY_CACHE, value: /store/cache}
              - {name: HF_HOME, value: /store/huggingface}
            envFrom:
              - secretRef: {name: storage-credentials, optional: true}
            resources:
              requests: {cpu: "2", memory: 12Gi}
              limits: {memory: 12Gi}
            volumeMounts:
              - {name: store, mountPath: /store}
        volumes:
          - name: store
            persistentVolumeClaim: {claimName: store}

  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext: {runAsNonRoot: true}
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists}
            - {key: cloud.google.com/gke-spot, operator: Exists}
            - {key: kubernetes.azure.com/scalesetpriority, operator: Exists}
          containers:
            - name: ray-worker
              image: IMAGE
              env:
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              resources:
                limits: {cpu: "3", memory: 12Gi, nvidia.com/gpu: 1}
