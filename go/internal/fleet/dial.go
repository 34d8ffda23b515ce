package main

import (
	"os"

	"example.com/ksr"
)

// scripts/build-release leaves this file out for a client that has no Dial.
func init() {
	if os.Getenv("ETCD_LOGIN") == "" {
		dial = ksr.Dial
	}
}
