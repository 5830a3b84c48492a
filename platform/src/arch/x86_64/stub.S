// The stub: Ravelin's code in a guest's host process.
//
// The stub decides nothing. It boots by running a script, and then carries out the Sentry's orders.
// It offers each syscall from a patched site to the shortcuts, which are compiled Rust in the next
// page. The guest can jump to any instruction here, so safety rests on the seccomp filter alone.

.pushsection .rodata.ravelin_stub, "a"
.macro label name
    .globl ravelin_stub_\name
    .hidden ravelin_stub_\name
ravelin_stub_\name:
.endm

// Loads a call's number and six arguments from memory.
.macro load_call base
    mov rax, [\base]
    mov rdi, [\base + 8]
    mov rsi, [\base + 16]
    mov rdx, [\base + 24]
    mov r10, [\base + 32]
    mov r8, [\base + 40]
    mov r9, [\base + 48]
.endm

// Makes a host syscall that needs the Sentry's consent.
.macro gated_call
    lea r15, [rip + 9f]
    jmp ravelin_stub_gate
9:
.endm

// Jumps to `outside` unless from <= rax < to.
.macro unless_within from, to, outside
    lea rcx, [rip + \from]
    cmp rax, rcx
    jb \outside
    lea rcx, [rip + \to]
    cmp rax, rcx
    jae \outside
.endm

// Applies `move` to each register that a syscall preserves, with its offset in `GeneralRegisters`.
.macro each_register move
    \move r8, 0
    \move r9, 8
    \move r10, 16
    \move r12, 32
    \move r13, 40
    \move r14, 48
    \move r15, 56
    \move rdi, 64
    \move rsi, 72
    \move rbp, 80
    \move rbx, 88
    \move rdx, 96
    \move rax, 104
    \move rsp, 120
.endm
.macro save register, offset
    mov gs:[{REGISTERS} + \offset], \register
.endm
.macro restore register, offset
    mov \register, gs:[{REGISTERS} + \offset]
.endm
.set .Lr10, 16
.set .Lr11, 24
.set .Lrdi, 64
.set .Lrsi, 72
.set .Lrbx, 88
.set .Lrdx, 96
.set .Lrax, 104
.set .Lrcx, 112
.set .Lrsp, 120
.set .Lrip, 128
.set .Lrflags, 136

// An entry of the prefetch table: the register that points to the argument, and how much to copy.
.set .Lshort, 0                         // A path or a struct: 256 bytes, or to the end of the page.
.set .Lcounted, 1                       // As many bytes as rdx says.
.set .Llock, 2                          // As `short`, if rsi is one of the commands for record locks.
.macro prefetch_arg number, register, amount
    .org .Lprefetch_table + \number, 0
    .byte .L\register + .L\amount
.endm

.set .Lshortcuts, ravelin_stub_image + {SHORTCUTS}
.set .Lcode_end, ravelin_stub_image + {CODE_LEN}

.balign 64
label image
    // An ELF header, and the one segment: this page, the shortcuts, the boot script and the vDSO.
    .ascii "\177ELF\2\1\1"
    .zero 9
    .short 2, 62                        // ET_EXEC, EM_X86_64
    .long 1
    .quad {BASE} + (ravelin_stub_boot - ravelin_stub_image), 64, 0
    .long 0
    .short 64, 56, 2, 0, 0, 0
    .long 1, 5                          // PT_LOAD, readable and executable
    .quad 0, {BASE}, 0, {IMAGE_LEN}, {IMAGE_LEN}, 4096
    .long 0x6474e551, 6                 // PT_GNU_STACK
    .quad 0, 0, 0, 0, 0, 16

// Runs the boot script. Each step is a syscall and the status to exit with if the syscall fails; a
// status of zero ignores failure. The last step has a negative number, and the address to jump to.
label boot
    // In a fork of the Sentry, these registers would leak the Sentry's addresses. The script's
    // syscalls overwrite the other registers.
    .irp register, ebx, esp, r12d, r13d, r14d, r15d
    xor \register, \register
    .endr
    movabs rbp, {SCRIPT}
1:  load_call rbp
    test rax, rax
    js 2f
    syscall
    mov rdi, [rbp + 56]
    add rbp, 64
    cmp rax, -4095
    jb 1b
    test edi, edi
    jz 1b
.Lexit:
    mov eax, {SYS_EXIT}
    syscall
2:  jmp rdi

// The gate: the only instruction from which the filter allows syscalls that change anything.
label gate
    syscall
label gate_end
    jmp r15

// ---- ptrace: the Sentry sets the registers, and runs one of these routines up to its breakpoint.

label exchange32
    lock cmpxchg [rdi], esi
    jmp ravelin_stub_stop
label exchange64
    lock cmpxchg [rdi], rsi
    jmp ravelin_stub_stop
label after_clone
    test rax, rax
    jz ravelin_stub_park
label stop
    int3

// Where a thread waits while no thread of the Sentry traces it.
label park
    mov eax, {SYS_PAUSE}
    gated_call
    jmp ravelin_stub_park

// ---- seccomp: rbx is the thread's slot of the mailbox, and rbp the order being carried out.

// A patched call site jumps here, with its return address in r11. Like `syscall`, this code may
// clobber rcx and r11, and must preserve the flags. GS points to the thread's slot, unless the
// guest has set GS itself.
.balign 16
label entry
    rdgsbase rcx
    bswap rcx
    lea ecx, [rcx + {LESS_BASE_HIGH_SWAPPED}]
    jrcxz 1f
label entry_without_gs
    ud2
1:  each_register save
    save r11, .Lrip
    save r11, .Lrcx
    rdgsbase rbx
    lea rsp, [rbx + {SLOT_LEN}]
    pushfq
    pop rax
    save rax, .Lrflags
    save rax, .Lr11
    rdfsbase rax
    mov [rbx + {FS_BASE}], rax
    cmp dword ptr [rbx + {ARE_SHORTCUTS_ENABLED}], 0
    je .Lask_sentry

// Compiled code may use the SSE registers, so they are saved at the top of the stack. Below them
// goes a `ravelin_shortcuts::Call`, last field first.
    sub rsp, 16 * 16
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    movaps [rsp + 16 * \n], xmm\n
    .endr
    lea rax, [rip + .Lhost_call]
    push rax
    movabs rax, {CLOCK}
    push rax
    movabs rax, {MAILBOX} + {WAITERS}
    push rax
    .irp offset, {WINDOW}, {LENT}
    lea rax, [rbx + \offset]
    push rax
    .endr
    .irp register, r9, r8, r10, rdx, rsi, rdi
    push \register
    .endr
    push qword ptr [rbx + {REGISTERS} + .Lrax]
    mov rdi, rsp
    cld
    call ravelin_stub_image + {SHORTCUTS}
.Lafter_shortcut:
    lea rsp, [rbx + {SLOT_LEN} - 16 * 16]
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15
    movaps xmm\n, [rsp + 16 * \n]
    .endr
    add rsp, 16 * 16
    cmp rax, {DECLINED}
    je .Lask_sentry
    save rax, .Lrax
    mov qword ptr [rbx + {FRAME}], 0
    jmp .Lleave

// The shortcuts' way to the host. An interrupt before the syscall has returned restarts this code
// from the top, and so ends a wait.
.Lhost_call:
    mov r8, rcx
.Lhost_call_restart:
    cmp esi, {FUTEX_WAIT_PRIVATE}
    jne 1f
    mov rax, -{EINTR}
    cmp dword ptr gs:[{INTERRUPT_SEEN}], 0
    jne .Lhost_call_end
1:  mov rax, r8
    xor r10d, r10d
    syscall
.Lhost_call_end:
    ret

.Lask_sentry:
    lea rbp, [rbx + {REGISTERS}]
    mov r14d, {CALLED}

// Prefetches an argument: copies to the slot the guest memory that the syscall will read first,
// which saves the Sentry a round trip. rbp points to the saved registers, and r14 holds the report.
// The result field gets the memory's address in its high 48 bits, and its length in the low 16.
.Lprefetch:
    mov rax, [rbp + .Lrax]
    cmp rax, offset .Lprefetch_table_len
    jae .Lno_prefetch
    lea rcx, [rip + .Lprefetch_table]
    movzx eax, byte ptr [rcx + rax]
    test al, offset .Llock
    jz 1f
    mov ecx, [rbp + .Lrsi]
    sub ecx, {F_GETLK}
    cmp ecx, {F_SETLKW} - {F_GETLK}
    ja .Lno_prefetch
1:  mov ecx, eax
    and ecx, -8
    jz .Lno_prefetch
    mov rsi, [rbp + rcx]
    cmp rsi, {LOWEST_ADDRESS}
    jb .Lno_prefetch
    mov rcx, [rbp + .Lrdx]
    test al, offset .Lcounted
    jnz 2f
    mov ecx, esi
    or ecx, -4096
    neg ecx
    mov eax, 256
    cmp ecx, eax
    cmova ecx, eax
2:  cmp rcx, {SMALL_COPY}
    ja .Lno_prefetch
    mov rdx, rsi
    shl rdx, 16
    or rdx, rcx
    lea rdi, [rbx + {DATA}]
    cld
.Lprefetch_copy:
    rep movsb
    jmp 3f
.Lno_prefetch:
    xor edx, edx
3:  mov [rbx + {RESULT}], rdx
    mov eax, r14d

// Gives the turn to the Sentry with the report in eax, and waits to get the turn back.
.Lreport:
    mov esi, eax
    rdtscp
    and ecx, 0xfff
    mov [rbx + {REPORT}], esi
    mov [rbx + {CPU}], cx
    mov [rbx + {REPORTED_AT}], eax
    mov [rbx + {REPORTED_AT} + 4], edx
    mov eax, {SENTRYS_TURN}
    xchg [rbx], eax
    test al, {ASLEEP}
    jz 1f
    mov esi, {FUTEX_WAKE}
    mov edx, 1
    mov rdi, rbx
    mov eax, {SYS_FUTEX}
    syscall
1:  xor r12d, r12d
.Lround:
    xor ecx, ecx
2:  test dword ptr [rbx], {SENTRYS_TURN}
    jz .Lorders
    inc ecx
    cmp ecx, [rbx + {SPINS}]
    ja 3f
    pause
    jmp 2b
3:  mov byte ptr [rbx + {IS_OFF_CPU}], 1
    inc r12d
    cmp r12d, [rbx + {YIELDS}]
    ja .Lsleep
    mov eax, {SYS_SCHED_YIELD}
    syscall
    mov byte ptr [rbx + {IS_OFF_CPU}], 0
    test dword ptr [rbx], {SENTRYS_TURN}
    jnz .Lround
    jmp 1f
.Lsleep:
    mov eax, {SENTRYS_TURN}
    mov edx, {SENTRYS_TURN} | {ASLEEP}
    lock cmpxchg [rbx], edx
    test al, {SENTRYS_TURN}
    jz 1f
    mov esi, {FUTEX_WAIT}
    xor r10d, r10d
    mov rdi, rbx
    mov eax, {SYS_FUTEX}
    syscall
    test dword ptr [rbx], {SENTRYS_TURN}
    jnz .Lsleep
1:  mov byte ptr [rbx + {IS_OFF_CPU}], 0
    rdtsc
    mov [rbx + {WOKE_AT}], eax
    mov [rbx + {WOKE_AT} + 4], edx

// Each cache line that the Sentry has touched is a cache miss here. Prefetching overlaps the
// misses, and leaves the registers' lines writable for the next syscall.
.Lorders:
    prefetchw [rbx + {REGISTERS}]
    prefetchw [rbx + {REGISTERS} + 64]
    prefetchw [rbx + {REGISTERS} + 128]
    prefetcht0 [rbx + {ORDERS} + 64]
    prefetcht0 [rbx + {DATA}]
    lea rbp, [rbx + {ORDERS} - 64]
.Lnext:
    add rbp, 64
    mov eax, [rbp + 56]
    mov rdi, [rbp]
    mov rsi, [rbp + 8]
    mov rdx, [rbp + 16]
    cmp eax, {RESUME}
    je .Lleave
    cmp eax, {COPY}
    je .Lcopy
    cmp eax, {CALL}
    je .Lcall
    cmp eax, {CALL_UNAIDED}
    je .Lcall_unaided
    cmp eax, {CLONE}
    je .Lclone
    cmp eax, {EXCHANGE32}
    je .Lexchange32
    cmp eax, {EXCHANGE64}
    je .Lexchange64
    cmp eax, {TRAP}
    jne .Ldone
    ud2

// A fault between these two labels fails the order.
.Lmay_fault:
.Lcopy:
    cld
    mov rcx, rdx
    rep movsb
    jmp .Lnext
.Lexchange32:
    mov eax, edx
    lock cmpxchg [rdi], esi
    jmp .Lresult
.Lexchange64:
    mov rax, rdx
    lock cmpxchg [rdi], rsi
.Lresult:
    mov [rbx + {RESULT}], rax
    jmp .Lnext
.Lfaulted:
    mov rax, -{EFAULT}
.Lfailed:
    mov [rbx + {RESULT}], rax
    mov eax, {FAILED}
    jmp .Lreport

.Lcall:
    load_call rbp
    gated_call
.Lcalled:
    cmp rax, -4095
    jae .Lfailed
    jmp .Lresult
.Lcall_unaided:
    load_call rbp
    syscall
    jmp .Lresult

// A forked child still maps its parent's mailbox, which the parent may already be reusing. So all
// that the child needs is in registers, and it touches no memory until it has its own mailbox.
.Lclone:
    mov r12, rdi
    mov r13, rdx
    xor edx, edx
    xor r10d, r10d
    xor r8d, r8d
    xor r9d, r9d
    mov eax, {SYS_CLONE}
    gated_call
    test rax, rax
    jnz .Lcalled
    // Check in with the Sentry. This `prctl` turns on Syscall User Dispatch if the host has it. The
    // host ignores r9, which carries the token.
    mov edi, {PR_SET_SYSCALL_USER_DISPATCH}
    mov esi, 1
    movabs rdx, {BASE}
    mov r10d, 4096
    mov r9, r13
    mov eax, {SYS_PRCTL}
    gated_call
    test r12d, {CLONE_VM}
    jnz .Lstarted
    movabs rdi, {MAILBOX}
    mov esi, {MAILBOX_LEN}
    mov edx, {MAILBOX_PROT}
    mov r10d, {MAILBOX_FLAGS}
    mov r8d, {FILE_SLOT}
    xor r9d, r9d
    mov eax, {SYS_MMAP}
    gated_call
    cmp rax, rdi
    jne .Lexit
label first_report
    movabs rsp, {MAILBOX} + {SLOT_LEN}
.Lstarted:
    lea rbx, [rsp - {SLOT_LEN}]
    // A fault by a read maps all pages of the slot that exist, and one by a write only its own.
    mov eax, [rbx]
.Ldone:
    mov eax, {DONE}
    jmp .Lreport

// Resumes the guest: through the signal frame that the slot names, or else directly. An interrupt
// in this range restarts it from the top, so the code must be safe to repeat.
.Lleave:
    cmp dword ptr [rbx + {INTERRUPT_SEEN}], 0
    jne .Linterrupted
    rdfsbase rcx
    mov rax, [rbx + {FS_BASE}]
    cmp rax, rcx
    je 2f
    wrfsbase rax
2:  mov rax, [rbx + {FRAME}]
    test rax, rax
    jz 1f
    mov rcx, [rbx + {GS_BASE}]
    wrgsbase rcx
    mov rsp, rax
.Lsigreturn:
    pop rax
    mov eax, {SYS_RT_SIGRETURN}
    syscall
1:  push qword ptr [rbx + {REGISTERS} + .Lrflags]
    popfq
    restore r11, .Lr11
    restore rcx, .Lrcx
    each_register restore
    jmp qword ptr gs:[{REGISTERS} + .Lrip]
.Lleave_end:
.Linterrupted:
    mov dword ptr [rbx + {INTERRUPT_SEEN}], 0
    mov eax, {INTERRUPTED}
    jmp .Lreport

// The handler of every signal. It runs on the stack in the thread's slot, with interrupts blocked.
label handler
    mov rbx, rsp
    and rbx, -{SLOT_LEN}
    lea rbp, [rdx + {FRAME_REGISTERS}]
    mov rax, [rbp + .Lrip]
    cmp edi, {INTERRUPT}
    je 1f
    unless_within .Lshortcuts, .Lcode_end, 3f
    lea rax, [rip + .Lafter_shortcut]
    mov [rbp + .Lrip], rax
    mov [rbp + .Lrbx], rbx
    mov qword ptr [rbp + .Lrax], {DECLINED}
    jmp .Lsigreturn
3:  unless_within .Lprefetch_copy, .Lno_prefetch, 2f
    mov [rbp + .Lrip], rcx
    jmp .Lsigreturn
2:  unless_within .Lmay_fault, .Lfaulted, .Ltrapped
    mov [rbp + .Lrip], rcx
    mov eax, [rsi + 8]
    mov [rbx + {FAULT}], edi
    mov [rbx + {FAULT} + 4], eax
    jmp .Lsigreturn
    // An interrupt that hits the stub's own code is recorded, and reported before the guest
    // resumes.
1:  unless_within ravelin_stub_image, .Lcode_end, .Ltrapped
    mov dword ptr [rbx + {INTERRUPT_SEEN}], 1
    unless_within .Lhost_call_restart, .Lhost_call_end, 2f
    lea rax, [rip + .Lhost_call_restart]
    mov [rbp + .Lrip], rax
    jmp .Lsigreturn
2:  unless_within .Lleave, .Lleave_end, .Lsigreturn
    lea rax, [rip + .Lleave]
    mov [rbp + .Lrip], rax
    mov [rbp + .Lrbx], rbx
    lea rax, [rbx + {SLOT_LEN}]
    mov [rbp + .Lrsp], rax
    jmp .Lsigreturn
.Ltrapped:
    mov [rbx + {FRAME}], rsp
    rdfsbase rax
    mov [rbx + {FS_BASE}], rax
    rdgsbase rax
    mov [rbx + {GS_BASE}], rax
    mov r14d, {TRAPPED}
    cmp edi, {SIGSYS}
    je .Lprefetch
    jmp .Lno_prefetch

// The prefetch table, by syscall number. It must list no futex word, since the Sentry has to read
// such a word after it has queued the waiter.
.Lprefetch_table:
    prefetch_arg 1, rsi, counted               // write
    prefetch_arg 2, rdi, short                 // open
    prefetch_arg 4, rdi, short                 // stat
    prefetch_arg 6, rdi, short                 // lstat
    prefetch_arg 7, rdi, short                 // poll
    prefetch_arg 13, rsi, short                // rt_sigaction
    prefetch_arg 14, rsi, short                // rt_sigprocmask
    prefetch_arg 18, rsi, counted              // pwrite64
    prefetch_arg 19, rsi, short                // readv
    prefetch_arg 20, rsi, short                // writev
    prefetch_arg 21, rdi, short                // access
    prefetch_arg 44, rsi, counted              // sendto
    prefetch_arg 46, rsi, short                // sendmsg
    prefetch_arg 47, rsi, short                // recvmsg
    prefetch_arg 72, rdx, lock                 // fcntl
    prefetch_arg 82, rdi, short                // rename
    prefetch_arg 83, rdi, short                // mkdir
    prefetch_arg 87, rdi, short                // unlink
    prefetch_arg 89, rdi, short                // readlink
    prefetch_arg 233, r10, short               // epoll_ctl
    prefetch_arg 257, rsi, short               // openat
    prefetch_arg 258, rsi, short               // mkdirat
    prefetch_arg 262, rsi, short               // newfstatat
    prefetch_arg 263, rsi, short               // unlinkat
    prefetch_arg 267, rsi, short               // readlinkat
    prefetch_arg 269, rsi, short               // faccessat
    prefetch_arg 332, rsi, short               // statx
.set .Lprefetch_table_len, . - .Lprefetch_table
label image_end

.purgem label
.purgem prefetch_arg
.purgem load_call
.purgem gated_call
.purgem unless_within
.purgem each_register
.purgem save
.purgem restore
.popsection
