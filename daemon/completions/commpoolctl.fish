# Completion of commpoolctl for fish.
function __commpoolctl_complete
    set -l words (commandline --current-process --cut-at-cursor --tokenize)
    set -l typed (commandline --current-token --cut-at-cursor)
    command -q $words[1]; or return
    set -l found (command $words[1] __complete $words[2..] "$typed" 2>/dev/null)
    switch "$found[1]"
        case :files
            __fish_complete_path "$typed"
        case :commands
            complete --do-complete "$typed"
        case '*'
            string join \n -- $found
    end
end
complete --command commpoolctl --no-files --arguments '(__commpoolctl_complete)'
