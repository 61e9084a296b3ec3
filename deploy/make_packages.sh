#!/usr/bin/env bash
# Packs the finished build in build/ as a .deb, and builds the wheel. Both go to build/packages.
# `./dev package` installs the tools, builds, and then runs this.
set -euo pipefail
umask 022

SOURCE=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
BUILD=$SOURCE/build
export SOURCE BUILD
out=$BUILD/packages
work=$(mktemp -d)

make_deb() {
  local version packager
  version=$(sed -n 's/^CMAKE_PROJECT_VERSION:STATIC=//p' "$BUILD/CMakeCache.txt")
  packager="${DEBFULLNAME:-$(id -un)} <${DEBEMAIL:-$(id -un)@localhost}>"
  mkdir "$work/commpool"
  cp -r "$SOURCE/deploy/debian" "$work/commpool"
  cd "$work/commpool"
  local control
  control=$(<debian/control)
  echo "${control/@PACKAGER@/"$packager"}" >debian/control
  cat >debian/changelog <<END
commpool ($version) unstable; urgency=medium

  * Built from source.

 -- $packager  $(date -R)
END
  dpkg-buildpackage --build=binary --no-sign --no-pre-clean
  mv ../commpool_*.deb "$out"
}

make_wheel() {
  # A build of its own, without the daemon or the tests, and kept for the next time.
  python -m pip wheel --no-deps --no-build-isolation --wheel-dir "$work" \
    --config-settings build-dir="$BUILD/wheel" "$SOURCE"
  # Adds the manylinux tag, by which pip refuses a system that is too old. It patches nothing, and
  # so fails if the library has come to need more than the C and C++ runtimes.
  auditwheel repair --patcher none --wheel-dir "$out" "$work"/commpool-*.whl
}

rm -rf "$out"
mkdir -p "$out"
# The tools say a great deal, which matters only if one fails.
exec 3>&1 4>&2 &>"$work/log"
trap '(($? == 0)) || cat "$work/log" >&4; rm -rf "$work"' EXIT
(make_deb)
make_wheel
ls "$out"/* >&3
