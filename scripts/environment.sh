# Source this with the name of an extra, or with none. It makes and enters a virtual environment with the project in it.
extra=${1:-}
environment=.venv/${extra:-plain}
if ! cmp -s pyproject.toml "$environment/pyproject.toml"; then
  python3 -m venv "$environment"
  "$environment/bin/python" -m pip install --quiet --disable-pip-version-check uv
  "$environment/bin/uv" pip install --quiet --compile-bytecode --python "$environment" --editable ".${extra:+[$extra]}"
  cp pyproject.toml "$environment"
fi
source "$environment/bin/activate"
