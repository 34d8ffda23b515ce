package ksr

import (
	"encoding/binary"
	"net/netip"

	"example.com/ksr/internal/cow"
)

// byAddress is a copy-on-write map of addresses. Its keys are smaller and faster to hash than a netip.Addr.
type byAddress[V any] struct {
	v4 cow.Map[uint32, V]
	v6 cow.Map[[16]byte, V]
}

func (m *byAddress[V]) get(addr netip.Addr) V {
	if addr.Is4() {
		return m.v4.Get(asNumber(addr))
	}
	return m.v6.Get(addr.As16())
}

func (m *byAddress[V]) set(now cow.Epoch, addr netip.Addr, value V) {
	if addr.Is4() {
		m.v4.Set(now, asNumber(addr), value)
	} else {
		m.v6.Set(now, addr.As16(), value)
	}
}

func (m *byAddress[V]) delete(now cow.Epoch, addr netip.Addr) {
	if addr.Is4() {
		m.v4.Delete(now, asNumber(addr))
	} else {
		m.v6.Delete(now, addr.As16())
	}
}

func asNumber(addr netip.Addr) uint32 {
	bytes := addr.As4()
	return binary.BigEndian.Uint32(bytes[:])
}
