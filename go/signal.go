package ksr

// A signal is a channel with room for one value, which it holds while the signal is raised.

func raise(signal chan struct{}) {
	select {
	case signal <- struct{}{}:
	default:
	}
}

func lower(signal chan struct{}) {
	select {
	case <-signal:
	default:
	}
}
