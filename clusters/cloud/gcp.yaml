# Spot GPU workers on GCP, for Ray's cluster launcher. README.md makes the network and the disk.
cluster_name: lottery
auth_mode: token
max_workers: 8
upscaling_speed: 8
idle_timeout_minutes: 5

provider:
  type: gcp
  project_id: null # Ray refuses null. It would create a project for a name that it cannot find.
  region: us-central1
  availability_zone: us-central1-a
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      machineType: n2-standard-4
      # A node type without a network gets the default one, with SSH open to the world.
      networkInterfaces:
        - network: global/networks/lottery
          accessConfigs: [{type: ONE_TO_ONE_NAT}]
      disks:
        # `ray down` deletes the head, and the next one boots from the same disk.
        - {boot: true, autoDelete: false, source: zones/us-central1-a/disks/lottery-head}
  gpu:
    min_workers: 0
    resources: {CPU: 4, GPU: 1}
    node_config:
      machineType: g2-standard-4
      scheduling:
        provisioningModel: SPOT
        instanceTerminationAction: DELETE
        onHostMaintenance: TERMINATE
        automaticRestart: false
      networkInterfaces:
        - network: global/networks/lottery
          accessConfigs: [{type: ONE_TO_ONE_NAT}]
      disks:
        - boot: true
          autoDelete: true
          initializeParams:
            diskSizeGb: "100"
            diskType: zones/us-central1-a/diskTypes/pd-balanced
            sourceImage: projects/ubuntu-os-accelerator-images/global/images/family/ubuntu-accelerator-2404-amd64-with-nvidia-580

# Paths on the right are relative to the checkout, where `ray up` must run.
file_mounts:
  ~/source/pyproject.toml: pyproject.toml
  ~/source/README.md: README.md
  ~/source/lottery: lottery
  ~/source/search: search
rsync_exclude: [__pycache__]
# A worker that starts days after the head must still get the head's versions.
# Ray refuses a worker whose Python differs even in the patch version.
cluster_synced_files: [~/python-version.txt, ~/requirements.txt]

setup_commands:
  # A new machine's own updates hold apt's locks for a while.
  - >-
    sudo DEBIAN_FRONTEND=noninteractive timeout --foreground 600 sh -c
    'until apt-get update -qq && apt-get install -y -qq g++ python3-venv tmux;
    do sleep 10; done'
  # The image's own Python only installs uv, which supplies Python 3.14 and its headers.
  - python3 -m venv ~/uv && ~/uv/bin/pip install --quiet uv
  - grep -q venv/bin/activate ~/.bashrc || echo '. ~/venv/bin/activate' >>~/.bashrc
head_setup_commands:
  - ~/uv/bin/uv venv --managed-python --seed --allow-existing --python 3.14 ~/venv
  - ~/venv/bin/python -c 'import platform; print(platform.python_version())' >~/python-version.txt
  - ~/venv/bin/pip install --quiet ~/source google-api-python-client cryptography
  - ~/venv/bin/pip freeze --exclude lottery-search >~/requirements.txt
worker_setup_commands:
  - ~/uv/bin/uv venv --managed-python --seed --allow-existing --python "$(cat ~/python-version.txt)" ~/venv
  - ~/venv/bin/pip install --quiet --no-cache-dir --requirement ~/requirements.txt

head_start_ray_commands:
  # A second `ray up` leaves a running search alone. The Jobs API runs whatever it is sent, so it
  # listens on loopback, for an SSH tunnel.
  - >-
    ulimit -n 65536; pgrep -x gcs_server ||
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
    --include-dashboard=true --dashboard-host=127.0.0.1 --disable-usage-stats
worker_start_ray_commands:
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
