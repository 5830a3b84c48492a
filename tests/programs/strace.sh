echo hello > greeting
strace -ff -qq -o trace -e trace=openat,write,exit_group sh -c 'cat greeting | wc -c; exit 3' || echo "status $?"
cat trace.* | grep -c 'openat(AT_FDCWD, "greeting", O_RDONLY) *= 3'
grep -ho 'exit_group(3' trace.*

# A call is made to fail, by way of a seccomp filter.
strace -f -qq --seccomp-bpf -o /dev/null -e trace=mkdir -e inject=mkdir:error=EDQUOT mkdir new 2>&1 || echo refused
ls new 2>/dev/null || echo "not made"
