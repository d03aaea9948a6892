#!/bin/bash
# Puts the libraries from a build folder into the package in this checkout.
set -euo pipefail
cd "$(dirname "$0")/.."
for library in "$1"/python/bindings/{libweft_private,_native*}.so; do
  # A new file, not a write into the old one, which a running process may have mapped.
  cp --update --remove-destination --preserve=timestamps "$library" python/torch_weft/
done
