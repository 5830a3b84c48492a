export SHELL=/bin/sh LANG=C.UTF-8
mux() { tmux -S "$PWD/socket" -f /dev/null "$@"; }
shows() { until mux capture-pane -p -t "$1" | grep -x "$2"; do sleep 0.05; done; }

mux new-session -d -x 80 -y 24 "PS1= sh"
mux split-window -h "PS1= sh"
mux send-keys -t 0 'echo $((6 * 7))' Enter
shows 0 42
mux send-keys -t 1 'echo sleeping; sleep 600' Enter
shows 1 sleeping
until [ "$(mux display-message -p -t 1 '#{pane_current_command}')" = sleep ]; do sleep 0.05; done
mux send-keys -t 1 C-c
mux send-keys -t 1 'echo; stty size' Enter
shows 1 '24 39'
mux kill-server
