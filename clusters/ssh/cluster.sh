#!/usr/bin/env bash
# A Ray cluster on machines that you reach by SSH. See README.md beside this file.
set -euo pipefail

usage="Usage: $0 install|up|down HEAD [WORKER...]"

# These functions run on a machine, in its ~/lottery-node.

exit_with_error() {
  echo "$host: $*" >&2
  exit 1
}

install_package() {
  local python_version=$1 ray_version=$2
  python3 -m venv uv
  uv/bin/pip install --quiet --upgrade uv
  uv/bin/uv venv --quiet --seed --allow-existing --python "$python_version" venv
  venv/bin/pip install --quiet ./source ${ray_version:+"ray==$ray_version"}
  cat >environment <<'END'
export PATH=~/lottery-node/venv/bin:$PATH
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH=~/lottery-node/token
export RAY_USAGE_STATS_ENABLED=0
unset RAY_AUTH_TOKEN
END
}

get_python_version() {
  venv/bin/python -c 'import platform; print(platform.python_version())'
}

get_ray_version() {
  venv/bin/python -c 'from importlib.metadata import version; print(version("ray"))'
}

check_machine() {
  local firewalled=$1 addresses public
  [[ -f environment ]] || exit_with_error "lottery-search is not installed. Run install first."
  command -v tmux >/dev/null || exit_with_error "tmux is missing. Install it."
  [[ $(get_host_address) != 127.* ]] ||
    exit_with_error "this host name resolves to loopback." \
      "Use an address that the other machines reach."
  # Ray listens on every interface, whatever --node-ip-address says.
  addresses=$(hostname -I)
  public=$(venv/bin/python -c '
import ipaddress, sys
print(*(a for a in sys.argv[1].split() if ipaddress.ip_address(a).is_global))' "$addresses")
  [[ -z $public || $firewalled == 1 ]] ||
    exit_with_error "Ray would listen on a public address ($public). If a firewall blocks it," \
      "set FIREWALLED=1."
}

get_host_address() {
  cut -d ' ' -f 3 <<<"$SSH_CONNECTION"
}

get_or_create_token() {
  [[ -s token ]] || store_token "$(venv/bin/python -c 'import secrets; print(secrets.token_hex())')"
  cat token
}

store_token() {
  [[ -n $1 ]] || exit_with_error "the token is empty."
  (umask 077 && printf %s "$1" >token.new)
  mv token.new token
}

# A separate tmux server lets Ray outlive the SSH connection, and be stopped by process id.
get_ray_pid() {
  tmux -L lottery-ray list-panes -F '#{pane_pid}' 2>/dev/null
}

start_ray() {
  local log=ray-$HOSTNAME.log # The machines may share their home directory.
  if get_ray_pid >/dev/null; then return; fi
  : >"$log"
  # shellcheck disable=SC2016
  tmux -L lottery-ray -f /dev/null new-session -d \
    bash -c '. ./environment && exec "$@" &>"$0"' "$log" \
    ray start --block --node-ip-address="$(get_host_address)" "$@"
  until grep -q 'Ray runtime started' "$log"; do
    get_ray_pid >/dev/null || exit_with_error "Ray did not start."$'\n'"$(tail -n 20 "$log")"
    sleep 1
  done
}

stop_ray() {
  local pid
  pid=$(get_ray_pid) || return 0
  kill "$pid"
  while get_ray_pid >/dev/null; do sleep 1; done
}

# The remaining functions run on the local machine.

# run_remotely HOST FUNCTION [ARGUMENT...]. Standard input carries the call, so `ps` shows no token.
run_remotely() {
  local host=$1
  shift
  {
    declare -f
    printf 'set -euo pipefail; host=%q; mkdir -p ~/lottery-node; cd ~/lottery-node\n' "$host"
    printf '%q ' "$@"
  } | ssh -4 "$host" bash -s
}

install_cluster() {
  local source=lottery-node/source head_version='' ray_version=''
  for host; do
    tar -cz -C "$(dirname "$0")/../.." --exclude __pycache__ \
      pyproject.toml README.md lottery search |
      ssh -4 "$host" "rm -rf $source && mkdir -p $source && tar -xz -C $source"
    run_remotely "$host" install_package "${head_version:-${PYTHON:-3.14}}" "$ray_version"
    # Ray refuses a worker whose Python or Ray differs from the head's, even in the patch version.
    [[ $head_version ]] || head_version=$(run_remotely "$host" get_python_version | tail -n 1)
    [[ $ray_version ]] || ray_version=$(run_remotely "$host" get_ray_version | tail -n 1)
    echo "$host: installed, with Python $head_version"
  done
}

start_cluster() {
  local head=$1 token address
  for host; do run_remotely "$host" check_machine "${FIREWALLED:-0}"; done
  # A login script may print before the answer.
  token=$(run_remotely "$head" get_or_create_token | tail -n 1)
  address=$(run_remotely "$head" get_host_address | tail -n 1)
  # The Jobs API runs whatever it is sent, so it listens on loopback, for an SSH tunnel.
  run_remotely "$head" start_ray --head --port=6379 --disable-usage-stats \
    --include-dashboard=true --dashboard-host=127.0.0.1
  echo "$head: up"
  for host in "${@:2}"; do
    run_remotely "$host" store_token "$token"
    run_remotely "$host" start_ray --address="$address:6379"
    echo "$host: up"
  done
}

stop_cluster() {
  local status=0
  for host in "${@:2}" "$1"; do
    if run_remotely "$host" stop_ray; then echo "$host: down"; else status=1; fi
  done
  return "$status"
}

if [[ $# -lt 2 || ! $1 =~ ^(install|up|down)$ ]]; then
  echo "$usage" >&2
  exit 2
fi
case $1 in
  install) install_cluster "${@:2}" ;;
  up) start_cluster "${@:2}" ;;
  down) stop_cluster "${@:2}" ;;
esac
