# Finds what commpoold and commpoolctl need. If any of it is missing, COMMPOOL_DAEMON=AUTO turns
# them off and leaves the reason in `no_daemon_because`, and ON is an error.
find_package(PkgConfig)
find_package(Protobuf MODULE)
foreach(package absl ZLIB CLI11 nlohmann_json spdlog utf8cpp)
  find_package(${package} QUIET)
endforeach()
if(PkgConfig_FOUND)
  pkg_check_modules(GRPC IMPORTED_TARGET grpc++)
  pkg_check_modules(SYSTEMD IMPORTED_TARGET libsystemd)
  pkg_check_modules(PROMETHEUS IMPORTED_TARGET prometheus-cpp-pull)
  pkg_check_modules(TOML IMPORTED_TARGET tomlplusplus)
  pkg_check_modules(NCURSES IMPORTED_TARGET ncursesw)
endif()
find_program(GRPC_CPP_PLUGIN grpc_cpp_plugin)
find_path(GRPC_PROTO_DIR grpc/health/v1/health.proto PATHS /usr/share/grpc-proto)

set(variables PkgConfig_FOUND Protobuf_FOUND Protobuf_PROTOC_EXECUTABLE absl_FOUND ZLIB_FOUND
  CLI11_FOUND nlohmann_json_FOUND spdlog_FOUND utf8cpp_FOUND GRPC_FOUND SYSTEMD_FOUND
  PROMETHEUS_FOUND TOML_FOUND NCURSES_FOUND GRPC_CPP_PLUGIN GRPC_PROTO_DIR)
set(packages pkg-config libprotobuf-dev protobuf-compiler libabsl-dev zlib1g-dev
  libcli11-dev nlohmann-json3-dev libspdlog-dev libutfcpp-dev libgrpc++-dev libsystemd-dev
  prometheus-cpp-dev libtomlplusplus-dev libncurses-dev protobuf-compiler-grpc grpc-proto)
set(missing "")
foreach(variable package IN ZIP_LISTS variables packages)
  if(NOT ${variable})
    string(APPEND missing " ${package}")
  endif()
endforeach()

if(missing)
  set(advice "On Debian or Ubuntu:\n  apt-get install${missing}")
  if(NOT COMMPOOL_DAEMON STREQUAL "AUTO")
    message(FATAL_ERROR "commpoold needs packages that are missing. ${advice}")
  endif()
  set(COMMPOOL_DAEMON OFF)
  set(no_daemon_because "Packages were missing when it was built. ${advice}")
  message(WARNING "Building without commpoold. ${no_daemon_because}")
endif()
