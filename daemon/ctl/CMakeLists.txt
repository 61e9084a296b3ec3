set(completions ${PROJECT_SOURCE_DIR}/daemon/completions)
foreach(shell bash fish zsh)
  file(READ ${completions}/commpoolctl.${shell} ${shell}_script)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${completions}/commpoolctl.${shell})
endforeach()
configure_file(completion_scripts.cc.in completion_scripts.cc @ONLY)

add_executable(commpoolctl
  child.cc
  completion.cc
  control_client.cc
  doctor.cc
  doctor_daemon.cc
  doctor_gpu.cc
  doctor_session.cc
  history.cc
  json.cc
  main.cc
  manual.cc
  public_status.cc
  reclaim.cc
  reexport_probe.cc
  report.cc
  run.cc
  screen.cc
  selection.cc
  shared_daemon.cc
  show.cc
  snapshot.cc
  table.cc
  tenants.cc
  timeline.cc
  top.cc
  top_view.cc
  turn_settings.cc
  words.cc
  ../base/cgroup.cc
  ../base/files.cc
  ${CMAKE_CURRENT_BINARY_DIR}/completion_scripts.cc)
target_link_libraries(commpoolctl PRIVATE
  commpool_flags commpool_protos nlohmann_json::nlohmann_json PkgConfig::NCURSES)
target_compile_definitions(commpoolctl PRIVATE COMMPOOL_LIBDIR="${CMAKE_INSTALL_LIBDIR}")

install(FILES ${completions}/commpoolctl.bash RENAME commpoolctl
  DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions COMPONENT daemon)
install(FILES ${completions}/commpoolctl.fish
  DESTINATION ${CMAKE_INSTALL_DATADIR}/fish/vendor_completions.d COMPONENT daemon)
install(FILES ${completions}/commpoolctl.zsh RENAME _commpoolctl
  DESTINATION ${CMAKE_INSTALL_DATADIR}/zsh/vendor-completions COMPONENT daemon)

# The commands and options in the man pages are those of --help.
set(man ${PROJECT_SOURCE_DIR}/daemon/man)
foreach(page commpoolctl.1 commpoold.8)
  set_property(TARGET commpoolctl APPEND PROPERTY LINK_DEPENDS ${man}/${page}.in)
  add_custom_command(TARGET commpoolctl POST_BUILD
    COMMAND commpoolctl __manual < ${man}/${page}.in > ${page} VERBATIM)
  string(REGEX MATCH "[0-9]$" section ${page})
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${page}
    DESTINATION ${CMAKE_INSTALL_MANDIR}/man${section} COMPONENT daemon)
endforeach()
install(FILES ${man}/commpool.toml.5 DESTINATION ${CMAKE_INSTALL_MANDIR}/man5 COMPONENT daemon)
