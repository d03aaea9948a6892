#!/bin/bash
# Unpacks Debian 13's rusticl and all that it needs into build/rusticl, from apt's own mirror. It installs nothing.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=build/rusticl
[ ! -d $folder ] || exit 0
mkdir -p build
work=$(mktemp -d "$PWD/$folder.XXXX")
trap 'rm -rf "$work"' EXIT

# shellcheck disable=SC2016
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
if [ -z "$mirror" ]; then
  echo "apt lists no Debian mirror, expected one. On Debian, run apt-get update first." >&2
  exit 1
fi

# With an empty list of what is installed, apt fetches the C library too.
mkdir -p "$work"/{lists/partial,archives/partial,parts,root}
touch "$work/status"
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >"$work/sources.list"
apt=(apt-get -qq -o Dir::State="$work" -o Dir::State::status="$work/status" -o Dir::Cache="$work"
  -o Dir::Etc::sourcelist="$work/sources.list" -o Dir::Etc::sourceparts="$work/parts" -o APT::Sandbox::User="$(id -un)")
"${apt[@]}" update --error-on=any
"${apt[@]}" install -y --download-only --no-install-recommends mesa-opencl-icd
for package in "$work"/archives/*.deb; do
  dpkg-deb -x "$package" "$work/root"
done

# Clang looks for its headers in ../lib, seen from the folder of its library.
(cd "$work/root/usr/lib" && ln -s llvm-*/lib lib)
# Mesa has the path of its maths library compiled in. This copy gets one of the same length, from the checkout's root.
ln -s usr/lib/clc/spirv64-mesa3d-.spv "$work/root/maths-from-clc.spv"
LC_ALL=C sed -i --follow-symlinks "s|/usr/lib/clc/spirv64-mesa3d-.spv|$folder/maths-from-clc.spv|" \
  "$work"/root/usr/lib/*/libRusticlOpenCL.so.1
mv "$work/root" $folder
