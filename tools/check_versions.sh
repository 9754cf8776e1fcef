#!/usr/bin/env bash
# Builds and tests on each supported minor version of torch. Needs uv.
#
#   tools/check_versions.sh [PYTEST ARGUMENTS]
#
# VERSIONS chooses other pairs of Python and torch, as in "3.12:2.11 3.15:newest". The environments
# are kept in ENVIRONMENTS.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH=$PWD

rows=("| Python, torch | result |" "|---|---|")
status=0
for pair in ${VERSIONS:-3.12:2.11 3.13:2.12 3.13:2.13 3.14:2.14 3.14:2.15 3.15:2.16}; do
  environment=${ENVIRONMENTS:-$PWD/build/environments}/${pair/:/-}
  python=$environment/bin/python
  torch=("torch==${pair#*:}.*")
  [[ $pair == *:newest ]] && torch=(torch --upgrade-package torch)
  if
    uv venv --quiet --allow-existing --python "${pair%:*}" "$environment" &&
      uv pip install --quiet --python "$python" "${torch[@]}" -r pyproject.toml --extra test &&
      "$python" -W error::RuntimeWarning -c "import torch_polar" &&
      "$python" -m pytest -n 2 "$@"
  then result=passed; else result=FAILED status=1; fi
  found=$("$python" -c "import sys, torch; print(sys.version.split()[0], torch.__version__, sep=', ')")
  rows+=("| ${found:-$pair} | $result |")
done
printf '%s\n' "" "${rows[@]}"
exit $status
