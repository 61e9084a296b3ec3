include(Protos.cmake)

# Pure: no I/O, clock, gRPC, protobuf or CUDA.
add_library(commpool_ledger STATIC
  ledger/card.cc
  ledger/drains.cc
  ledger/explain.cc
  ledger/holder_index.cc
  ledger/lease_table.cc
  ledger/ledger.cc
  ledger/lending.cc
  ledger/mappings.cc
  ledger/name_table.cc
  ledger/policy.cc
  ledger/pool.cc
  ledger/queue.cc
  ledger/restore.cc
  ledger/room_requests.cc
  ledger/room_schedule.cc
  ledger/session_table.cc
  ledger/swaps.cc
  ledger/tenants.cc
  ledger/usage_totals.cc
  ledger/warm_slabs.cc
  base/text.cc
  base/units.cc)
target_link_libraries(commpool_ledger PUBLIC commpool_common absl::strings PRIVATE utf8cpp)

# All of the daemon that has no gRPC.
add_library(commpool_engine STATIC
  engine/card_reader.cc
  engine/engine.cc
  engine/history.cc
  base/cgroup.cc
  base/event_loop.cc
  base/files.cc
  base/log.cc
  base/process_info.cc
  engine/log_events.cc
  record/changes.cc
  record/record.cc
  record/record_format.cc
  base/runtime_dir.cc
  engine/service_manager.cc
  session/connection.cc
  session/exec_locks.cc
  session/from_proto.cc
  session/outgoing.cc
  session/peer.cc
  session/session_registry.cc
  session/session_calls.cc
  session/session_server.cc
  session/tenant.cc
  slabs/device.cc
  slabs/gpu_device.cc
  slabs/nvml.cc
  slabs/slab_store.cc
  slabs/workers.cc)
target_link_libraries(commpool_engine
  PUBLIC commpool_ledger commpool_messages
  PRIVATE spdlog::spdlog PkgConfig::SYSTEMD ZLIB::ZLIB)

add_library(commpool_flags STATIC config/config.cc config/flags.cc)
target_link_libraries(commpool_flags PUBLIC commpool_ledger CLI11::CLI11)

add_library(commpool_config STATIC
  config/config_file.cc
  config/ledger_options.cc
  engine/reloader.cc
  config/section.cc)
target_link_libraries(commpool_config PUBLIC commpool_engine commpool_flags PRIVATE PkgConfig::TOML)

add_library(commpool_metrics STATIC
  metrics/families.cc
  metrics/metrics_server.cc
  metrics/snapshot.cc)
target_link_libraries(commpool_metrics PUBLIC commpool_config PRIVATE PkgConfig::PROMETHEUS)

add_executable(commpoold
  control/calls.cc
  control/cards.cc
  control/control_server.cc
  control/lists.cc
  control/messages.cc
  control/reflection.cc
  control/status_server.cc
  main.cc)
target_link_libraries(commpoold PRIVATE commpool_config commpool_metrics commpool_protos)

# In a batch, GCC takes this file for a header, and objects to its anonymous namespace.
set_source_files_properties(control/control_server.cc PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON)

add_subdirectory(ctl)

# Only the first three are on the path of a lease.
commpool_optimize(2 commpool_ledger commpool_engine commpool_messages)
commpool_optimize(1
  commpool_protos commpool_flags commpool_config commpool_metrics commpoold commpoolctl)
