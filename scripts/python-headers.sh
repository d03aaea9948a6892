#!/bin/bash
# Gathers a Python's headers in one folder, for a compiler that does not search the host's.
# usage: python-headers.sh PYTHON FOLDER
set -euo pipefail
"$1" - "$2" <<'END'
import shutil, sys, sysconfig
from pathlib import Path

headers = Path(sysconfig.get_path("include"))
# Debian's pyconfig.h only chooses among the real ones, which are each in their architecture's folder.
for folder in headers, headers.parent / (sysconfig.get_config_var("MULTIARCH") or "") / headers.name:
    if folder.is_dir():
        shutil.copytree(folder, sys.argv[1], dirs_exist_ok=True)
END
