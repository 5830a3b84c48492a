cat >Makefile <<'END'
all: hello threads static
hello: hello.o libgreet.so
	$(CC) -o $@ hello.o -L. -lgreet -Wl,-rpath,'$$ORIGIN'
static: hello.o greet.o
	$(CC) -static -o $@ $^
libgreet.so: greet.c
	$(CC) -shared -fPIC -o $@ $<
threads: threads.cc
	$(CXX) -pthread -o $@ $<
END
echo 'void greet(const char *); int main(void) { greet("make"); }' >hello.c
cat >greet.c <<'END'
#include <stdio.h>
void greet(const char *name) { printf("hello, %s\n", name); }
END
cat >threads.cc <<'END'
#include <cstdio>
#include <future>
int main() {
    auto result = std::async(std::launch::async, []() -> int { throw 42; });
    try { result.get(); } catch (int thrown) { std::printf("caught %d\n", thrown); }
}
END
make -j2 | sort
./hello
./static
./threads
make -j2
sha256sum hello.o
