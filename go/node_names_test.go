package ksr

import (
	"log/slog"
	"strings"
	"testing"
)

// tests/v1/node_names.rs has the other cases.
func TestTheFirewallOfAnUnknownNodeGetsAWarning(t *testing.T) {
	t.Parallel()
	etcd := startServer(t)
	etcd.write(writes{
		"status/firewall/complete": []byte("{}"), "status/firewall/live": []byte("{}"),
		"firewall/nodes/n1/shop/db": []byte(`{"pod": {"name": "shop/db"}}`),
	})
	etcd.write(writes{"status/nodes/complete": []byte("{}")})
	for node, warns := range map[string]bool{"n1": false, "n2": true} {
		lines := make(lineChannel, 100)
		view := must(Follow(t.Context(), etcd.client, ForFirewall(node), WithLogger(slog.New(slog.NewTextHandler(lines, nil)))))
		until(t, view, func(batch *Batch) bool { return batch.First })
		if hasWarned := len(lines) > 0 && strings.Contains(<-lines, "has no node"); hasWarned != warns {
			t.Errorf("for %s, there is a warning: %v", node, hasWarned)
		}
	}
}

type lineChannel chan string

func (c lineChannel) Write(line []byte) (int, error) {
	c <- string(line)
	return len(line), nil
}
