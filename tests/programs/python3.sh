cat >main.py <<'END'
import asyncio, concurrent.futures, hashlib, mmap, multiprocessing, os, signal, subprocess, threading

def square(number):
    return number * number

def count(shared, done):
    for _ in range(200):
        with shared.get_lock():
            shared.value += 1
    done.put(True)

async def ask_child():
    child = await asyncio.create_subprocess_exec("rev", stdin=-1, stdout=-1)
    return await child.communicate(b"oicnysa\n")

if __name__ == "__main__":
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        digests = pool.map(lambda n: hashlib.sha1(bytes(n * 100_000)).hexdigest()[:6], range(16))
        print(*digests)
    barrier = threading.Barrier(4)
    threads = [threading.Thread(target=barrier.wait) for _ in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]

    print(subprocess.run(["tr", "a-z", "A-Z"], input=b"x" * 300_000, capture_output=True).stdout[-3:])
    print(subprocess.run("kill -9 $$", shell=True).returncode)
    try:
        subprocess.run(["sleep", "1000"], timeout=0.05)
    except subprocess.TimeoutExpired as error:
        print(type(error).__name__)
    try:
        subprocess.run(["/no/such/program"])
    except OSError as error:
        print(error)
    print(asyncio.run(ask_child()))

    for method in ["fork", "spawn", "forkserver"]:
        context = multiprocessing.get_context(method)
        with context.Pool(2) as pool:
            print(method, sum(pool.map(square, range(1000))))
        shared, done = context.Value("i", 0), context.Queue()
        workers = [context.Process(target=count, args=(shared, done)) for _ in range(2)]
        [worker.start() for worker in workers]
        print([done.get() for _ in workers], shared.value)
        [worker.join() for worker in workers]

    with open("mapped", "w+b", buffering=0) as file:
        file.write(b"before")
        mmap.mmap(file.fileno(), 0)[:] = b"mapped"
        print(os.pread(file.fileno(), 6, 0))
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    print(signal.sigwait([signal.SIGALRM]))
END
python3 main.py
