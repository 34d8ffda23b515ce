package ksr

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
)

// scripts/test installs this program.
const etcdProgram = "../.tools/bin/etcd"

// An owner cleans up the servers. It is a test, or the whole test run in the case of the examples.
type owner interface {
	Cleanup(func())
	Context() context.Context
	TempDir() string
	Fatal(...any)
}

// freeAddress returns an address that stays reserved for the test even while its server is down. The port is below the
// kernel's ephemeral range, and a listener on the next port shows other tests that it is taken.
func freeAddress(t owner) string {
	for {
		port := 2 * (6_000 + rand.N(10_000))
		marker, err := net.Listen("tcp", fmt.Sprintf("127.0.0.1:%d", port+1))
		if err != nil {
			continue
		}
		t.Cleanup(func() { marker.Close() })
		if trial, err := net.Listen("tcp", fmt.Sprintf("127.0.0.1:%d", port)); err == nil {
			trial.Close()
			return trial.Addr().String()
		}
	}
}

func startEtcdProgram(t owner, args ...string) *exec.Cmd {
	command := exec.Command(must(filepath.Abs(etcdProgram)), args...)
	command.Dir, command.Env = t.TempDir(), []string{}
	// The kernel kills etcd when the test process dies, even after a panic.
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := command.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { kill(command) })
	return command
}

func kill(command *exec.Cmd) {
	_ = command.Process.Kill()
	_ = command.Wait()
}

func connect(t owner, address string, options ...grpc.DialOption) *clientv3.Client {
	client := must(clientv3.New(clientv3.Config{Endpoints: []string{address}, Logger: zap.NewNop(), DialOptions: options}))
	t.Cleanup(func() { client.Close() })
	return client
}

// withTimeout returns a context with a generous timeout, because tests share the machine.
func withTimeout(t owner) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 90*time.Second)
	t.Cleanup(cancel)
	return ctx
}

// A server is a real etcd on loopback.
type server struct {
	t                           owner
	address, peer, data, backup string
	process                     *exec.Cmd
	client                      *clientv3.Client
}

func startServer(t owner) *server {
	s := &server{t: t, address: freeAddress(t), peer: "http://" + freeAddress(t), data: t.TempDir() + "/data"}
	s.start()
	return s
}

func (s *server) start() {
	s.process = startEtcdProgram(s.t, "--data-dir", s.data, "--heartbeat-interval=20", "--election-timeout=200", "--bcrypt-cost=4",
		"--listen-client-urls", "http://"+s.address, "--advertise-client-urls", "http://"+s.address,
		"--listen-peer-urls", s.peer, "--initial-advertise-peer-urls", s.peer, "--initial-cluster", "default="+s.peer)
	awaitListener(s.t, s.address)
	s.client = connect(s.t, s.address)
	must(s.client.Get(withTimeout(s.t), "health"))
}

func awaitListener(t owner, address string) {
	for ctx := withTimeout(t); ; sleep(ctx, 20*time.Millisecond) {
		if connection, err := net.Dial("tcp", address); err == nil {
			connection.Close()
			return
		} else if ctx.Err() != nil {
			t.Fatal(err)
		}
	}
}

func (s *server) backUp() {
	s.backup = s.t.TempDir()
	_ = s.process.Process.Signal(syscall.SIGSTOP)
	defer s.process.Process.Signal(syscall.SIGCONT)
	must(0, os.CopyFS(s.backup, os.DirFS(s.data)))
}

// replace restarts etcd with the data in folder, or with no data if folder is empty.
func (s *server) replace(folder string) {
	kill(s.process)
	must(0, os.RemoveAll(s.data))
	if folder != "" {
		must(0, os.CopyFS(s.data, os.DirFS(folder)))
	}
	s.start()
}

func (s *server) startProxy() string {
	address := freeAddress(s.t)
	startEtcdProgram(s.t, "grpc-proxy", "start", "--endpoints", s.address, "--listen-addr", address, "--advertise-client-url", address)
	awaitListener(s.t, address)
	return address
}

// A relay forwards connections until it is cut, and counts the bytes of the replies.
type relay struct {
	address string
	replied atomic.Int64

	mu    sync.Mutex
	isCut bool
	open  []net.Conn
}

func startRelay(t owner, target string) *relay {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	r := &relay{address: listener.Addr().String()}
	t.Cleanup(func() { listener.Close(); r.setCut(true) })
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			r.carry(client, target)
		}
	}()
	return r
}

func (r *relay) carry(client net.Conn, target string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	server, err := net.Dial("tcp", target)
	if err != nil {
		client.Close()
		return
	}
	pump := func(to io.Writer, from io.Reader) {
		_, _ = io.Copy(to, from)
		client.Close()
		server.Close()
	}
	if r.open = append(r.open, client); r.isCut {
		client.Close()
	}
	go pump(server, client)
	go pump(client, io.TeeReader(server, r))
}

func (r *relay) Write(bytes []byte) (int, error) {
	r.replied.Add(int64(len(bytes)))
	return len(bytes), nil
}

func (r *relay) setCut(isCut bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.isCut = isCut; isCut {
		for _, connection := range r.open {
			connection.Close()
		}
	}
}
