package ksr

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
)

// Dial returns an etcd client with all that an agent in production needs. It does not wait for etcd.
//
// The address is an endpoint, or several with commas between them. The secret is the folder of the agents' Secret, with
// ca.crt, tls.crt and tls.key, which are read again for each connection. With an empty address, the Secret's file
// endpoint gives it. With an empty secret, the client has no certificate.
func Dial(address, secret string) (*clientv3.Client, error) {
	endpoints, err := parseEndpoints(address, secretFolder(secret))
	if err != nil {
		return nil, fmt.Errorf("ksr: %w", err)
	}
	retries := backoff.DefaultConfig
	retries.BaseDelay, retries.MaxDelay = 100*time.Millisecond, 2*time.Second
	config := clientv3.Config{
		Endpoints: endpoints,
		// A view polls more often than this, so a connection that works is sent no ping.
		DialKeepAliveTime:    30 * time.Second,
		DialKeepAliveTimeout: 30 * time.Second,
		// A view logs each problem once. etcd's client would log every retry.
		Logger: zap.NewNop(),
		DialOptions: []grpc.DialOption{
			grpc.WithConnectParams(grpc.ConnectParams{Backoff: retries, MinConnectTimeout: 30 * time.Second}),
			// Each view has a connection of its own, so the client's would only cost the server memory. This must be longer
			// than probeAfter, or a view that waits would lose its connection too.
			grpc.WithIdleTimeout(time.Minute),
			// To size the windows, gRPC would follow each reply with a ping, which etcd must answer.
			grpc.WithStaticStreamWindowSize(2 * pageBytes),
			grpc.WithStaticConnWindowSize(4 * pageBytes),
		},
	}
	if secret != "" {
		first, err := secretFolder(secret).credentials()
		if err != nil {
			return nil, fmt.Errorf("ksr: %w", err)
		}
		config.DialOptions = append(config.DialOptions, grpc.WithTransportCredentials(renewing{first, secretFolder(secret)}))
	}
	return clientv3.New(config)
}

func parseEndpoints(address string, secret secretFolder) (endpoints []string, err error) {
	if strings.TrimSpace(address) == "" && secret != "" {
		contents, err := secret.read("endpoint")
		if err != nil {
			return nil, err
		}
		address = string(contents)
	}
	for text := range strings.SplitSeq(address, ",") {
		if text = strings.TrimSpace(text); text == "" {
			continue
		}
		endpoint, err := parseEndpoint(text)
		if err != nil {
			return nil, err
		} else if secret != "" && (strings.HasPrefix(endpoint, "http://") || strings.HasPrefix(endpoint, "unix://")) {
			return nil, fmt.Errorf("%s would ignore the Secret's certificates; write https://, or give no Secret", endpoint)
		}
		endpoints = append(endpoints, endpoint)
	}
	if endpoints == nil {
		return nil, errors.New("give at least one etcd endpoint")
	}
	return endpoints, nil
}

// parseEndpoint adds etcd's default port where there is none.
func parseEndpoint(text string) (string, error) {
	if strings.HasPrefix(text, "unix:///") {
		return text, nil
	} else if strings.Contains(text, "@") {
		return "", errors.New("an endpoint has a user name in it; to log in, create the client with clientv3.New")
	}
	withScheme := text
	if !strings.Contains(text, "://") {
		withScheme = "//" + text
	}
	parsed, err := url.Parse(withScheme)
	if err != nil || parsed.Hostname() == "" || strings.Trim(parsed.Path, "/") != "" || !slices.Contains([]string{"", "http", "https"}, parsed.Scheme) {
		return "", fmt.Errorf("%q is not an endpoint; write host:port, http://host:port, https://host:port or unix:///path", text)
	}
	port := cmp.Or(parsed.Port(), "2379")
	if number, err := strconv.ParseUint(port, 10, 16); err != nil || number == 0 {
		return "", fmt.Errorf("%q is not an endpoint; give a port from 1 to 65535", text)
	}
	hostPort := net.JoinHostPort(parsed.Hostname(), port)
	return strings.TrimPrefix(parsed.Scheme+"://"+hostPort, "://"), nil
}

type secretFolder string

// read removes the byte-order mark that some editors add.
func (s secretFolder) read(name string) ([]byte, error) {
	contents, err := os.ReadFile(filepath.Join(string(s), name))
	if err != nil {
		return nil, fmt.Errorf("%w; give the folder in which the agents' Secret is mounted", err)
	}
	return bytes.TrimPrefix(contents, []byte("\ufeff")), nil
}

func (s secretFolder) credentials() (credentials.TransportCredentials, error) {
	files := map[string][]byte{}
	for _, name := range []string{"ca.crt", "tls.crt", "tls.key"} {
		contents, err := s.read(name)
		if err != nil {
			return nil, err
		}
		files[name] = contents
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(files["ca.crt"]) {
		return nil, fmt.Errorf("ca.crt in %s holds no usable certificate; give one in PEM form", s)
	}
	identity, err := tls.X509KeyPair(files["tls.crt"], files["tls.key"])
	if err != nil {
		return nil, fmt.Errorf("tls.crt and tls.key in %s: %w; give a certificate and its own key, in PEM form", s, err)
	}
	return credentials.NewTLS(&tls.Config{RootCAs: roots, Certificates: []tls.Certificate{identity}}), nil
}

// renewing reads the Secret for each handshake. A tls.Config can renew the client's certificate, but not the authority.
type renewing struct {
	credentials.TransportCredentials
	secret secretFolder
}

func (r renewing) ClientHandshake(ctx context.Context, authority string, conn net.Conn) (net.Conn, credentials.AuthInfo, error) {
	latest, err := r.secret.credentials()
	if err != nil {
		return nil, nil, err
	}
	return latest.ClientHandshake(ctx, authority, conn)
}

func (r renewing) Clone() credentials.TransportCredentials { return r }
