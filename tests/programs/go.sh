cat >main.go <<'END'
package main

import (
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"syscall"
	"time"
)

func main() {
	// The collector can stop this loop only with a signal.
	go func() {
		for {
		}
	}()
	results, sum := make(chan int), 0
	for n := 0; n < 1000; n++ {
		go func(n int) { results <- len(make([]byte, n*100)) }(n)
	}
	for n := 0; n < 1000; n++ {
		sum += <-results
	}
	runtime.GC()
	fmt.Println(sum)

	output, err := exec.Command("echo", "child").Output()
	fmt.Printf("%q %v\n", output, err)
	reader, _, _ := os.Pipe()
	reader.SetReadDeadline(time.Now().Add(5 * time.Millisecond))
	fmt.Println(reader.Read(output))
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGUSR1)
	syscall.Kill(os.Getpid(), syscall.SIGUSR1)
	fmt.Println(<-signals)

	defer func() { fmt.Println(recover()) }()
	var nowhere *int
	*nowhere = 1
}
END
go build -o program main.go
./program
