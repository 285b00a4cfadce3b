# Spot GPU workers on AWS, for Ray's cluster launcher. README.md fills in the words in capitals.
cluster_name: lottery
auth_mode: token
max_workers: 8
upscaling_speed: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  # `ray down` then stops the head, and the next `ray up` starts it with its disk.
  cache_stopped_nodes: true
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      ImageId: IMAGE_ID
      # A node type without a group gets one from Ray, with SSH open to the world.
      SecurityGroupIds: [GROUP_ID]
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true, DeleteOnTermination: false}
  gpu:
    min_workers: 0
    resources: {CPU: 4, GPU: 1}
    node_config:
      InstanceType: g6.xlarge
      InstanceMarketOptions: {MarketType: spot}
      ImageId: IMAGE_ID
      SecurityGroupIds: [GROUP_ID]
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 150, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true}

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
  - ~/venv/bin/pip install --quiet ~/source boto3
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
