// A small service and its clients in one process: workers take keys from a channel, and store and
// fetch a document for each over HTTP on loopback. The service keeps the documents in files.
// Usage: store, in a folder that it may write to.
package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"path"
	"sync"
	"time"
)

const (
	workers   = 16
	documents = 4000
	deadline  = time.Minute
	// The service takes writes in batches, as a database does.
	batchInterval = time.Millisecond
)

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

type write struct {
	name string
	body []byte
	done chan error
}

// writeBatches collects writes, and carries them out at each tick.
func writeBatches(writes <-chan write) {
	var batch []write
	ticker := time.NewTicker(batchInterval)
	for {
		select {
		case next := <-writes:
			batch = append(batch, next)
		case <-ticker.C:
			for _, each := range batch {
				each.done <- os.WriteFile(each.name, each.body, 0o644)
			}
			batch = nil
		}
	}
}

// serve starts the service, and returns its address.
func serve() net.Addr {
	writes := make(chan write)
	go writeBatches(writes)
	handle := func(response http.ResponseWriter, request *http.Request) {
		name := path.Base(request.URL.Path)
		if request.Method == http.MethodGet {
			http.ServeFile(response, request, name)
			return
		}
		body, err := io.ReadAll(request.Body)
		must(err)
		done := make(chan error)
		writes <- write{name, body, done}
		must(<-done)
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(err)
	go func() { must(http.Serve(listener, http.HandlerFunc(handle))) }()
	return listener.Addr()
}

var client = http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: workers}}

func call(method, url string, body []byte) []byte {
	ctx, cancel := context.WithTimeout(context.Background(), deadline)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, method, url, bytes.NewReader(body))
	must(err)
	response, err := client.Do(request)
	must(err)
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	must(err)
	return answer
}

func storeAndFetch(url string) {
	document := bytes.Repeat([]byte(url), 64)
	call(http.MethodPut, url, document)
	if !bytes.Equal(call(http.MethodGet, url, nil), document) {
		log.Fatalf("%s came back changed", url)
	}
}

func main() {
	address := serve()
	keys := make(chan int)
	var running sync.WaitGroup
	running.Add(workers)
	for worker := 0; worker < workers; worker++ {
		go func() {
			defer running.Done()
			for key := range keys {
				storeAndFetch(fmt.Sprintf("http://%s/%d.txt", address, key))
			}
		}()
	}
	for key := 0; key < documents; key++ {
		keys <- key
	}
	close(keys)
	running.Wait()
}
