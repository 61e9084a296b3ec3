#compdef commpoolctl
# Completion of commpoolctl for zsh.
_commpoolctl() {
  local -a found
  found=(${(f)"$(${(Q)words[1]/#\~/$HOME} __complete "${(@Q)words[2,CURRENT]}" 2>/dev/null)"})
  case $found[1] in
    :files) _files ;;
    :commands) _command_names -e ;;
    *) compadd -a found ;;
  esac
}
if [[ $funcstack[1] == _commpoolctl ]]; then
  _commpoolctl "$@" # Loaded from $fpath, for a completion that is under way.
else
  compdef _commpoolctl commpoolctl
fi
