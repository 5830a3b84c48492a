seq 1 20000 | grep 7 | sort -r | head -3 | tr 0-9 a-j
yes | head -2
echo "broken pipe: ${PIPESTATUS[*]}"
diff <(printf 'a\nb\n') <(printf 'a\nc\n') || echo "differ: $?"
echo "$(echo outer "$(echo inner)")"
cat <<<"here string" | { cat /dev/stdin >/dev/stdout; } | cat
{ echo out; echo err >&2; } 2>&1 | sed 's/^/piped /'

mkfifo fifo
echo "through a fifo" >fifo &
cat fifo
wait

exec 3<>file
echo "kept open" >&3
rm file
cat /dev/fd/3
exec 3>&-

coproc UPPER { read -r line; echo "${line^^}"; read -r _; }
echo coprocess >&"${UPPER[1]}"
read -r reply <&"${UPPER[0]}"
echo "$reply"
echo >&"${UPPER[1]}"
wait

printf '#!/bin/sh -e\necho "script: $0 $*"\n' >script
chmod +x script
./script one two
(exit 3) || echo "subshell: $?"
