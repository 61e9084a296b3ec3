# Completion of commpoolctl for bash.
_commpoolctl() {
  # Not COMP_WORDS, which splits a tenant such as uid:1000 at its colon.
  local line=${COMP_LINE:0:COMP_POINT} words
  read -ra words <<<"$line"
  [[ $line == *[[:space:]] ]] && words+=("")
  mapfile -t COMPREPLY < <("${1/#\~/$HOME}" __complete "${words[@]:1}" 2>/dev/null)
  case ${COMPREPLY[0]-} in
    :files)
      COMPREPLY=()
      compopt -o default
      ;;
    :commands) mapfile -t COMPREPLY < <(compgen -c -- "$2") ;;
    *)
      # Bash replaces only $2, the part of the word after such a colon.
      local kept=${words[-1]%"$2"}
      COMPREPLY=("${COMPREPLY[@]#"$kept"}")
      ;;
  esac
}
complete -F _commpoolctl commpoolctl
