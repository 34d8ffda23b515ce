package ksr

import (
	"slices"
	"testing"
)

func TestTheClustersOfARootAreListed(t *testing.T) {
	t.Parallel()
	etcd := startServer(t)
	ctx := withTimeout(t)
	for _, key := range []string{"east/pods/a/b", "east/status/x", "east-2/identity", "_shared/x/y", "stray", "west/identity"} {
		must(etcd.client.Put(ctx, "/ksr/v1/"+key, ""))
	}
	must(etcd.client.Put(ctx, "/other/v1/north/identity", ""))
	client := must(Dial(" "+etcd.address+", ", ""))
	defer client.Close()
	for root, expected := range map[string][]string{"/ksr": {"east", "east-2", "west"}, "/other/": {"north"}, "/none": nil} {
		if names := must(Clusters(ctx, client, root)); !slices.Equal(names, expected) {
			t.Errorf("%s has %q", root, names)
		}
	}
}
