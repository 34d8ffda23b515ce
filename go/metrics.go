package ksr

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"sync"
)

// Metrics has the metrics of the views that were given it with [WithMetrics], until they end. Its zero value is ready.
// It is an HTTP handler, and needs no Prometheus library.
type Metrics struct {
	mu    sync.Mutex
	views map[string]*View
}

var metricsName = regexp.MustCompile(`^[-a-zA-Z0-9_./:]+$`)

var reasonLabels = map[string]error{
	"behind": ErrBehind, "disconnected": ErrDisconnected, "incomplete": ErrIncomplete, "no_reflector": ErrNoReflector,
	"saved": ErrSaved, "unknown_cluster": ErrUnknownCluster,
}

// register does nothing for a view that has no metrics.
func (m *Metrics) register(v *View) error {
	if m == nil {
		return nil
	} else if !metricsName.MatchString(v.metricsName) {
		return fmt.Errorf("%q cannot name a view's metrics; use letters, digits, '-', '_', '.', '/', ':' and nothing else", v.metricsName)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.dropEnded(); m.views[v.metricsName] != nil {
		return fmt.Errorf("the metrics already have a view called %q; give each view its own name", v.metricsName)
	} else if m.views == nil {
		m.views = map[string]*View{}
	}
	m.views[v.metricsName] = v
	return nil
}

func (m *Metrics) dropEnded() {
	maps.DeleteFunc(m.views, func(_ string, v *View) bool { return v.ctx.Err() != nil })
}

// WriteTo writes the metrics in Prometheus's text format.
func (m *Metrics) WriteTo(w io.Writer) (int64, error) {
	m.mu.Lock()
	m.dropEnded()
	views := maps.Clone(m.views)
	m.mu.Unlock()

	var page bytes.Buffer
	family := func(name, kind, help string, samples func(series string, v *View)) {
		fmt.Fprintf(&page, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, kind)
		for _, view := range slices.Sorted(maps.Keys(views)) {
			samples(fmt.Sprintf("%s{view=%q", name, view), views[view])
		}
	}
	family("ksr_client_applied_until_timestamp_seconds", "gauge", "The agent has applied every change that ksr had received by this time.", func(series string, v *View) {
		millis := max(v.applied.until().UnixMilli(), 0)
		fmt.Fprintf(&page, "%s} %d.%03d\n", series, millis/1000, millis%1000)
	})
	family("ksr_client_stale", "gauge", "Whether the view is stale for this reason.", func(series string, v *View) {
		reason := v.mailbox.staleReason()
		for _, label := range slices.Sorted(maps.Keys(reasonLabels)) {
			value := 0
			if errors.Is(reason, reasonLabels[label]) {
				value = 1
			}
			fmt.Fprintf(&page, "%s,reason=%q} %d\n", series, label, value)
		}
	})
	family("ksr_client_reconnects_total", "counter", "The view's connections to etcd after its first.", func(series string, v *View) {
		fmt.Fprintf(&page, "%s} %d\n", series, v.mailbox.reconnects.Load())
	})
	family("ksr_client_full_reads_total", "counter", "How often the view has begun to read all its keys.", func(series string, v *View) {
		fmt.Fprintf(&page, "%s} %d\n", series, v.mailbox.fullReads.Load())
	})
	return page.WriteTo(w)
}

// ServeHTTP answers a scrape.
func (m *Metrics) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
	// An error means that the scraper has gone.
	_, _ = m.WriteTo(w)
}
