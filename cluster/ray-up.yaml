# The same cluster on AWS machines: `ray up cluster/ray-up.yaml`. See docs/kubernetes.md.
# `ray up` makes a token and hands it to the nodes.
cluster_name: cm2ray
max_workers: 12
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false

# The token is mounted with its owner and mode 600, so this user needs the image's uid, 1000.
auth:
  ssh_user: ubuntu

docker:
  image: REGISTRY/cm2ray:0.5.0
  container_name: cm2ray
  run_options:
    - --ulimit=nofile=65536:65536
    # Ray adds only --runtime=nvidia, which exposes no GPU without this variable. In the image, it
    # would expose a Kubernetes node's GPUs to pods that requested none.
    - --env=NVIDIA_VISIBLE_DEVICES=all

# These run on the host. Ray calls docker without sudo.
initialization_commands:
  - test "$(id -u)" = 1000 || { echo "auth.ssh_user must have uid 1000" >&2; exit 1; }
  - sudo usermod --append --groups docker "$(id -un)"

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.xlarge
      # An Ubuntu image with Docker, NVIDIA's container toolkit and a driver for CUDA 13.
      ImageId: &system AMI
      # It needs the bucket and, for the autoscaler, EC2 and iam:PassRole on the workers' role.
      IamInstanceProfile: {Name: cm2ray-head}
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}
  cpu:
    min_workers: 0
    max_workers: 8
    resources: {}
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: *system
      IamInstanceProfile: &worker {Name: cm2ray-worker}
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {}
    node_config:
      InstanceType: g6.4xlarge
      ImageId: *system
      IamInstanceProfile: *worker
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk

# The image has all that is needed.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    RAY_AUTH_MODE=token ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379
