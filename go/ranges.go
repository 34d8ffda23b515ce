package ksr

import (
	"cmp"
	"net/netip"
	"slices"

	"example.com/ksr/ksrv1"
)

// rangesOf returns a peer's CIDR minus its except ranges. The result covers every address if the peer has no CIDR, and
// is empty if any range cannot be parsed.
func rangesOf(peer *ksrv1.FirewallEntry_Peer) []netip.Prefix {
	if peer.Cidr == "" {
		return allAddresses()
	}
	if block, ok := parseBlock(peer); ok {
		return subtract(block[0], block[1:])
	}
	return nil
}

// parseBlock returns the peer's CIDR, followed by its except ranges.
func parseBlock(peer *ksrv1.FirewallEntry_Peer) (block []netip.Prefix, ok bool) {
	for _, text := range append([]string{peer.Cidr}, peer.Except...) {
		prefix, err := netip.ParsePrefix(text)
		if err != nil {
			return nil, false
		}
		block = append(block, prefix.Masked())
	}
	return block, true
}

func subtract(whole netip.Prefix, holes []netip.Prefix) []netip.Prefix {
	holes = slices.DeleteFunc(slices.Clone(holes), func(hole netip.Prefix) bool { return !hole.Overlaps(whole) })
	if len(holes) == 0 {
		return []netip.Prefix{whole}
	} else if slices.ContainsFunc(holes, func(hole netip.Prefix) bool { return hole.Bits() <= whole.Bits() }) {
		return nil
	}
	bits := whole.Bits()
	bytes := whole.Addr().AsSlice()
	bytes[bits/8] |= 0x80 >> (bits % 8)
	upper, _ := netip.AddrFromSlice(bytes)
	return append(subtract(netip.PrefixFrom(whole.Addr(), bits+1), holes), subtract(netip.PrefixFrom(upper, bits+1), holes)...)
}

// within returns the addresses that lie in the ranges, each as a single-address prefix.
func within(addresses []string, ranges []netip.Prefix) (found []netip.Prefix) {
	for _, addr := range Addrs(addresses) {
		if anyContains(ranges, addr) {
			found = append(found, netip.PrefixFrom(addr, addr.BitLen()))
		}
	}
	return found
}

func anyContains(ranges []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(ranges, func(each netip.Prefix) bool { return each.Contains(addr) })
}

func withoutOverlaps(ranges []netip.Prefix) (kept []netip.Prefix) {
	slices.SortFunc(ranges, func(a, b netip.Prefix) int { return cmp.Or(a.Addr().Compare(b.Addr()), a.Bits()-b.Bits()) })
	for _, each := range ranges {
		if len(kept) == 0 || !kept[len(kept)-1].Overlaps(each) {
			kept = append(kept, each)
		}
	}
	return kept
}
