# Baton on AWS, with one NVIDIA L4 for each of the three stages. It starts four instances, billed until `ray down`.
# Needs boto3, the AWS CLI and credentials here. From the root of the checkout:
#
#   image=/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
#   id=$(aws ssm get-parameter --region us-west-2 --name $image --query Parameter.Value --output text)
#   sed -i.bak "s/^\( *ImageId:\).*/\1 $id/" deploy/ray/aws.yaml
#   ray up deploy/ray/aws.yaml
#   ray exec deploy/ray/aws.yaml 'ray status'            (until it lists every worker)
#   ray exec deploy/ray/aws.yaml --tmux 'baton serve --config ~/baton/deploy/ray/baton.yaml --ray-address auto --cluster-name baton 2>&1 | tee -ai ~/baton.log'
#   ray exec deploy/ray/aws.yaml 'tail ~/baton.log'   (until it says that Baton is ready, or why it is not)
#   ray attach deploy/ray/aws.yaml --port-forward 8000
#
# `baton scale` adds workers, up to max_workers, and so does autoscaling, which also lets idle ones go. They take minutes
# to set up, so raise placement-timeout in baton.yaml.
cluster_name: baton
auth_mode: token
max_workers: 6
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a  # one zone: KV crosses the network for every request
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: router
available_node_types:
  router:
    resources: {CPU: 0}
    node_config:
      <<: &image
        # Ubuntu 24.04 with Python 3.12 and NVIDIA's driver, which must be 580 or later. The commands above fill it in.
        # The head starts the workers, and the role that Ray gives it may not look an image up by name.
        ImageId: ami-FILL-ME-IN
        BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}]
      InstanceType: m6i.xlarge
  prefill:
    min_workers: 2
    max_workers: 4
    resources: {CPU: 8, GPU: 1, baton_prefill: 1}
    node_config:
      <<: *image
      InstanceType: g6.2xlarge
  decode:
    min_workers: 1
    max_workers: 2
    resources: {CPU: 8, GPU: 1, baton_decode: 1}
    node_config:
      <<: *image
      InstanceType: g6.2xlarge

file_mounts:
  ~/baton: .
rsync_exclude: ["**/.git", "**/.venv", "**/build", "**/*.so"]
rsync_filter: [.gitignore]

setup_commands:
  - sudo apt-get update && sudo apt-get -o DPkg::Lock::Timeout=600 install --yes python3-venv python3-dev g++ tmux
  - /usr/bin/python3 -m venv ~/baton-env
  - cd ~/baton && ~/baton-env/bin/pip install --constraint constraints.txt '.[cuda]'
  - grep -qs baton-env ~/.bashrc || echo 'export PATH=~/baton-env/bin:$PATH' >> ~/.bashrc
head_setup_commands:
  - ~/baton-env/bin/pip install boto3

# The start commands follow machines.yaml, which explains them. Resources come from the node types above.
head_start_ray_commands:
  - >-
    { test -e ~/ray_bootstrap_config.yaml || echo {} > ~/ray_bootstrap_config.yaml; } &&
    RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9
    ray start --head --port=6379 --num-cpus=0 --num-gpus=0 --object-store-memory=100000000
    --include-dashboard=false --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray start --address=$RAY_HEAD_IP:6379 --object-store-memory=100000000
