package ksr

import (
	"errors"
	"log/slog"
	"maps"
	"net/netip"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"example.com/ksr/ksrv1"
)

// tests/v1/state_files.rs also kills this client while it saves, and gives it damaged files.

// stateFileFor does not use t.TempDir, whose removal would fail the test if a last save were still being written.
func stateFileFor(t *testing.T) string {
	folder := must(os.MkdirTemp("", "ksr"))
	t.Cleanup(func() { os.RemoveAll(folder) })
	return folder + "/state"
}

// saveAndStop runs a view until it has saved a state that has this text.
func saveAndStop(t *testing.T, etcd *server, file, text string) {
	client := connect(t, etcd.address)
	defer client.Close()
	must(Follow(t.Context(), client, All[*ksrv1.Pod](), WithStateFile(file), quiet))
	for ctx := withTimeout(t); ; sleep(ctx, 10*time.Millisecond) {
		if contents, _ := os.ReadFile(file); strings.Contains(string(contents), text) {
			return
		} else if ctx.Err() != nil {
			t.Fatal("it has not saved", text)
		}
	}
}

func TestAViewStartsFromItsFileAndResumesWithoutARead(t *testing.T) {
	t.Parallel()
	etcd, file := startServer(t), stateFileFor(t)
	etcd.write(writes{"status/pods/complete": []byte("{}"), "status/pods/live": []byte("{}"), "pods/shop/old": []byte(`"n1"`)})
	started := time.Now().Truncate(time.Millisecond)
	saveAndStop(t, etcd, file, "shop/old")
	stopped := time.Now()
	etcd.write(writes{"pods/shop/old": []byte("null"), "pods/shop/new": []byte(`"n1"`)})

	view := must(Follow(t.Context(), etcd.client, All[*ksrv1.Pod](), WithStateFile(file), quiet))
	batch := must(view.Next(t.Context()))
	var stale *StaleError
	if !batch.First || !errors.As(batch.Stale, &stale) || !errors.Is(stale, ErrSaved) || stale.Since.Before(started) || stale.Since.After(stopped) {
		t.Errorf("the first batch is %+v", batch)
	} else if !maps.Equal(objectsOf(view), map[string]string{"old": "n1"}) {
		t.Errorf("it starts with %v", objectsOf(view))
	}
	expectStep(t, view, historyStep{Stale: new(""), Objects: map[string]string{"new": "n1"}, Removed: []string{"old"}})
	if reads := view.mailbox.fullReads.Load(); reads != 0 {
		t.Errorf("it has read %d times", reads)
	}
}

func TestAStoreThatIsOlderThanTheFileIsNotTrusted(t *testing.T) {
	t.Parallel()
	etcd, file := startServer(t), stateFileFor(t)
	etcd.write(writes{"status/pods/complete": []byte("{}"), "status/pods/live": []byte("{}"), "pods/shop/web": []byte(`"revoked"`)})
	etcd.backUp()
	etcd.write(writes{"pods/shop/web": []byte(`"latest"`)})
	saveAndStop(t, etcd, file, "latest")
	etcd.replace(etcd.backup)

	view := must(Follow(t.Context(), etcd.client, All[*ksrv1.Pod](), WithStateFile(file), quiet))
	expectStep(t, view, historyStep{Stale: new("incomplete"), Objects: map[string]string{"web": "latest"}, Never: []string{"revoked"}})
	etcd.write(writes{"pods/shop/web": []byte(`"repaired"`), "status/pods/live": []byte("{}")})
	go etcd.sendHeartbeats(t.Context())
	expectStep(t, view, historyStep{Stale: new(""), Objects: map[string]string{"web": "repaired"}, Never: []string{"revoked"}})
}

func TestAStateThatWasNeverCurrentHasNoAge(t *testing.T) {
	t.Parallel()
	etcd, file := startServer(t), stateFileFor(t)
	etcd.write(writes{"status/pods/complete": []byte("{}"), "pods/shop/web": []byte(`"n1"`)})
	saveAndStop(t, etcd, file, "shop/web")
	view := must(Follow(t.Context(), etcd.client, All[*ksrv1.Pod](), WithStateFile(file), quiet))
	var stale *StaleError
	if !errors.As(must(view.Next(t.Context())).Stale, &stale) || stale.Since.Unix() != 0 || !strings.Contains(stale.Error(), "never current") {
		t.Errorf("it is stale since %v: %v", stale.Since, stale)
	}
}

func TestAFileOfTheFirstFormatIsRead(t *testing.T) {
	file := t.TempDir() + "/state"
	must(0, os.WriteFile(file, must(os.ReadFile(casesFolder+"saved-state-1.bin")), 0o600))
	view := must(Follow(t.Context(), connect(t, freeAddress(t)), ForFirewall("n1"), WithStateFile(file), quiet))
	must(view.Next(t.Context()))
	admits := func(peer string) bool {
		return view.Firewall().AllowsPacket(netip.MustParseAddr("10.1.1.6"), Ingress, netip.MustParseAddr(peer), ksrv1.Protocol_PROTOCOL_TCP, 5432)
	}
	if !admits("10.1.1.5") || admits("10.1.1.9") {
		t.Errorf("the rules are %v", view.Firewall().Rules("shop/db-0", Ingress))
	}
}

func TestAPathThatCannotBeSavedToIsRefused(t *testing.T) {
	for path, says := range map[string]string{t.TempDir(): "not a regular file", "": "not a regular file", t.TempDir() + "/no/state": "its folder"} {
		_, err := Follow(t.Context(), connect(t, freeAddress(t)), All[*ksrv1.Pod](), WithStateFile(path))
		if err == nil || !strings.Contains(err.Error(), says) || !strings.Contains(err.Error(), path) {
			t.Errorf("%s: %v", path, err)
		}
	}
}

func TestSavesComeAtALimitedRateAndGoOnAfterAFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		folder := t.TempDir()
		m := newMirror([]scope{{keys: prefixRange("/a/")}})
		s, _, err := openSaver(folder+"/state", m, slog.New(slog.DiscardHandler))
		must(0, err)
		go s.run(t.Context())
		record := func(revision int64, sizes ...int) {
			u := update{revision: revision}
			for _, size := range sizes {
				u.edits = append(u.edits, edit{key: "/a/key", value: make([]byte, size), revision: revision})
			}
			s.record(u, m)
		}
		expectAfter := func(millis time.Duration, revision int64) {
			t.Helper()
			time.Sleep(millis * time.Millisecond)
			if saved := must(s.file.read(describeScope(m))).GetRevision(); saved != revision {
				t.Errorf("the file has revision %d, and not %d", saved, revision)
			}
		}
		record(1, 1)
		expectAfter(10, 1)
		record(2, 1<<20)
		expectAfter(900, 1)
		expectAfter(200, 2)
		record(3, 1<<20)
		expectAfter(4800, 2)
		expectAfter(200, 3)
		record(4, 1)
		s.hurry()
		expectAfter(700, 3)
		expectAfter(300, 4)
		record(5)
		expectAfter(60_000, 4)
		record(6)
		expectAfter(2000, 6)
		must(0, os.RemoveAll(folder))
		record(7, 1)
		expectAfter(10, 0)
		must(0, os.Mkdir(folder, 0o700))
		expectAfter(5000, 7)
	})
}
