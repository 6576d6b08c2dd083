# Baton on machines of your own. Each needs SSH, rsync, a C++ compiler and the same Python (3.11 or newer, with venv and
# its headers). The head also needs tmux, and a machine with a GPU needs NVIDIA's driver 580 or later.
# Fill in the addresses and the user. Then, from the root of the checkout:
#
#   ray up deploy/ray/machines.yaml
#   ray exec deploy/ray/machines.yaml 'ray status'       (until it lists every worker)
#   ray exec deploy/ray/machines.yaml --tmux 'baton serve --config ~/baton/deploy/ray/baton.yaml --ray-address auto --cluster-name baton 2>&1 | tee -ai ~/baton.log'
#   ray exec deploy/ray/machines.yaml 'tail ~/baton.log'   (until it says that Baton is ready, or why it is not)
#   ray attach deploy/ray/machines.yaml --port-forward 8000
#
# To give a worker one role, say how many ranks it takes in ~/baton-resources.json there: {"baton_prefill": 2}
# The start commands stop nothing, so a second `ray up` cannot end a live server. First run `ray down`, and then
# `ray stop` on each worker.
cluster_name: baton
auth_mode: token

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]

auth:
  ssh_user: baton
  ssh_private_key: ~/.ssh/id_ed25519

file_mounts:
  ~/baton: .
rsync_exclude: ["**/.git", "**/.venv", "**/build", "**/*.so"]
rsync_filter: [.gitignore]

setup_commands:
  - python3 -m venv ~/baton-env
  - cd ~/baton && ~/baton-env/bin/pip install --constraint constraints.txt '.[cuda]'
  - grep -qs baton-env ~/.bashrc || echo 'export PATH=~/baton-env/bin:$PATH' >> ~/.bashrc

# The head runs the router and takes no stage.
# Without ray_bootstrap_config.yaml (`ray up` writes it) a head asks cloud metadata addresses where it runs, and it
# sends one report even with usage stats off. So the file is made sure of, and the report stays on this host.
# Ray's newer autoscaler counts this head among the workers, and so would leave one machine out.
head_start_ray_commands:
  - >-
    { test -e ~/ray_bootstrap_config.yaml || echo {} > ~/ray_bootstrap_config.yaml; } &&
    RAY_enable_autoscaler_v2=0 RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9
    ray start --head --port=6379 --num-cpus=0 --num-gpus=0 --object-store-memory=100000000
    --include-dashboard=false --autoscaling-config=~/ray_bootstrap_config.yaml

# Baton keeps nothing in Ray's object store, which would otherwise claim 30% of memory.
worker_start_ray_commands:
  - >-
    ray start --address=$RAY_HEAD_IP:6379 --object-store-memory=100000000
    --resources="$(cat ~/baton-resources.json 2>/dev/null || echo {})"
