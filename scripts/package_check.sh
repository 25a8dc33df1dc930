#!/usr/bin/env bash
# Installs shardwise as users would, each way into a clean environment outside the checkout, and generates text with it.
#
#   scripts/package_check.sh [wheel] [sdist] [git] [checkout] [FILE.whl]     Default: the first three.
#
# It builds without CUDA, as a machine without nvcc would. `git` installs the last commit. `checkout` builds a wheel
# in place with this environment's tools, so that ccache has most of it from `make build`.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export SKBUILD_CMAKE_DEFINE="SHARDWISE_CUDA=OFF;SHARDWISE_WERROR=${WERROR:-OFF}"

check() {
  local venv=$work/venv
  python -m venv --clear --without-pip "$venv"
  python -m pip --python "$venv/bin/python" install --quiet --no-compile --disable-pip-version-check "$1"
  (
    cd "$work"
    export PATH=$venv/bin  # No compiler.
    python -c '
import importlib.resources, importlib.util, shardwise
assert importlib.util.find_spec("torch") is None
assert all(importlib.resources.files(shardwise).joinpath(name).is_file() for name in ("py.typed", "_core.pyi"))'
    text=$(shardwise generate openai-community/gpt2 "1, 2, 3, 4," --tp 2 --device cpu --max-new-tokens 4)
    [[ $text == *"5, 6,"* ]] || { echo "$1 generated: $text" >&2 && exit 1; }
  )
  echo "$1 works"
}

[ $# -gt 0 ] || set -- wheel sdist git
for route in "$@"; do
  case "$route" in
    wheel) python -m build --outdir "$work" "$checkout" >/dev/null; check "$work"/*.whl ;;
    sdist) python -m build --sdist --outdir "$work" "$checkout" >/dev/null; check "$work"/*.tar.gz ;;
    git) check "git+file://$checkout" ;;
    checkout)
      CXX=${CXX:-c++} pip wheel --quiet --no-deps --no-build-isolation -Cbuild-dir=build/wheel \
        --wheel-dir "$work/in-place" "$checkout"
      check "$work"/in-place/*.whl
      ;;
    *.whl) check "$(realpath "$route")" ;;
    *) echo "$route is no route; use wheel, sdist, git, checkout or the path of a wheel" >&2 && exit 2 ;;
  esac
done
