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

# The programs of the finished build, and the licence of each library that goes into the wheel.
stage_programs() {
  install -D --strip --target-directory "$work/bin" "$BUILD"/bin/{commpoold,commpoolctl}
  local library package
  for library in $(ldd "$work"/bin/* | awk '$2 == "=>" {print $3}' | sort -u); do
    package=$(dpkg-query --search "*/$(basename "$(realpath "$library")")" | head -n1)
    package=${package%%:*}
    install -D --mode 644 "/usr/share/doc/$package/copyright" "$work/bin/licenses/$package"
  done
}

make_wheel() {
  # A build of its own for the library, which is kept for the next time.
  python -m pip wheel --no-deps --no-build-isolation --wheel-dir "$work" \
    --config-settings build-dir="$BUILD/wheel" --config-settings cmake.define.COMMPOOL_DAEMON=OFF \
    --config-settings cmake.define.COMMPOOL_PROGRAMS="$work/bin" "$SOURCE"
  # Copies in gRPC and the programs' other libraries, and adds the manylinux tag, by which pip
  # refuses a system that is too old.
  auditwheel repair --wheel-dir "$out" "$work"/commpool-*.whl
}

rm -rf "$out"
mkdir -p "$out"
# The tools say a great deal, which matters only if one fails.
exec 3>&1 4>&2 &>"$work/log"
trap '(($? == 0)) || cat "$work/log" >&4; rm -rf "$work"' EXIT
(make_deb)
stage_programs
make_wheel
ls "$out"/* >&3
