# Each stressor checks its own results, for a bounded number of rounds.
for stressor in fork vfork clone pthread exit-group wait kill sigq sigsegv ptrace pidfd \
    vm mmap mremap mprotect madvise brk memfd \
    hdd dir dentry link rename fallocate fcntl lockf flock xattr sendfile copy-file \
    pipe fifo msg sem sem-sysv shm shm-sysv mq futex eventfd splice; do
    stress-ng --quiet --verify --timeout 2 --temp-path . "--$stressor" 1 "--$stressor-ops" 20 \
        --vm-bytes 8M --mmap-bytes 4M --mremap-bytes 4M --hdd-bytes 4M --fallocate-bytes 4M --memfd-bytes 4M \
        --memfd-fds 8 --copy-file-bytes 128M --shm-bytes 1M --shm-sysv-bytes 1M --clone-max 16 --pthread-max 16 \
        --dir-dirs 64 --dentries 64 >&2
    echo "$stressor"
done
