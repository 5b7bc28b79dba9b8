# A CPU head and up to eight GPU spot workers on AWS, for `ray up cluster.yaml`. See docs/clusters.md.
# Replace everything in capitals: YOUR_BUCKET, YOUR_GROUP, YOUR_IMAGE and YOUR_PROFILE.
# The security group must be your own: one that Ray creates opens SSH to the world, whatever rules you add.
cluster_name: mdfe-search
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2 # Your GPU quota, image, security group and bucket must all be of this region.
  cache_stopped_nodes: false # Spot instances cannot be stopped, only terminated.

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # No trial can land here.
    node_config:
      InstanceType: m6i.xlarge
      ImageId: YOUR_IMAGE # A "Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04)" of the region.
      SecurityGroupIds: [YOUR_GROUP]
      IamInstanceProfile: {Name: YOUR_PROFILE}
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}}]
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4, GPU: 1}
    node_config:
      InstanceType: g5.xlarge
      ImageId: YOUR_IMAGE
      InstanceMarketOptions: {MarketType: spot}
      SecurityGroupIds: [YOUR_GROUP]
      IamInstanceProfile: {Name: YOUR_PROFILE}
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}}]

# One by one, since Ray reads and hashes all that is mounted, even what it does not send: .venv, runs, datasets.
file_mounts:
  ~/mdfe-search/mdfe: ./mdfe
  ~/mdfe-search/reports: ./reports
  ~/mdfe-search/search: ./search
  ~/mdfe-search/spaces: ./spaces
  ~/mdfe-search/pyproject.toml: ./pyproject.toml
  ~/mdfe-search/README.md: ./README.md
  ~/mdfe-search/LICENSE: ./LICENSE
  ~/.ray/auth_token: ~/.ray/auth_token # Made by `ray get-auth-token --generate`.
rsync_exclude: ["**/__pycache__"]

setup_commands:
  # The image's own Python is too old. Ray refuses a node whose Python differs, even in the last number.
  - test -d ~/venv || (sudo apt-get update && sudo apt-get install -y pipx && pipx run uv venv --seed --python 3.14.8 ~/venv)
  - grep -q RAY_AUTH_MODE ~/.bashrc || echo 'export RAY_AUTH_MODE=token PATH=~/venv/bin:$PATH' >> ~/.bashrc
  - aws s3 sync --only-show-errors s3://YOUR_BUCKET/data ~/data
# Workers install the head's exact versions, however much later they start: Ray refuses a node with another Ray.
head_setup_commands:
  - cd ~/mdfe-search && ~/venv/bin/pip install -e '.[aws]'
  - ~/venv/bin/pip freeze --exclude-editable > ~/constraints.txt
cluster_synced_files: [~/constraints.txt]
worker_setup_commands:
  - cd ~/mdfe-search && ~/venv/bin/pip install -c ~/constraints.txt -e '.[aws]'

head_start_ray_commands:
  - ~/venv/bin/ray stop
  # The autoscaler would end a worker after 30 minutes of set-up, which PyTorch and a large dataset can take.
  - >-
    ulimit -n 65536; RAY_AUTOSCALER_RECONCILE_RAY_INSTALL_STATUS_TIMEOUT_S=5400
    RAY_AUTH_MODE=token ~/venv/bin/ray start --head --port=6379 --dashboard-host=127.0.0.1
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ~/venv/bin/ray stop
  - ulimit -n 65536; RAY_AUTH_MODE=token ~/venv/bin/ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
