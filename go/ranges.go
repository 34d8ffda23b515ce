package ksr

import (
	"cmp"
	"net/netip"
	"slices"

	"example.com/ksr/ksrv1"
)

// rangesOf returns a peer's CIDR minus its except ranges, as sorted ranges that do not overlap. It reports false if any
// range cannot be parsed.
func rangesOf(peer *ksrv1.FirewallEntry_Peer) ([]netip.Prefix, bool) {
	whole, err := netip.ParsePrefix(peer.Cidr)
	if err != nil {
		return nil, false
	}
	var holes []netip.Prefix
	for _, text := range peer.Except {
		hole, err := netip.ParsePrefix(text)
		if err != nil {
			return nil, false
		}
		if hole.Overlaps(whole) {
			holes = append(holes, hole.Masked())
		}
	}
	return appendWithout(nil, whole.Masked(), withoutOverlaps(holes)), true
}

// appendWithout appends the parts of whole that are in no hole. The holes are sorted, and each of them overlaps whole.
func appendWithout(ranges []netip.Prefix, whole netip.Prefix, holes []netip.Prefix) []netip.Prefix {
	bits := whole.Bits()
	if len(holes) == 0 {
		return append(ranges, whole)
	} else if holes[0].Bits() <= bits {
		return ranges
	}
	bytes := whole.Addr().AsSlice()
	bytes[bits/8] |= 0x80 >> (bits % 8)
	middle, _ := netip.AddrFromSlice(bytes)
	split, _ := slices.BinarySearchFunc(holes, middle, compareStart)
	ranges = appendWithout(ranges, netip.PrefixFrom(whole.Addr(), bits+1), holes[:split])
	return appendWithout(ranges, netip.PrefixFrom(middle, bits+1), holes[split:])
}

// within returns the addresses that lie in the block, each as a single-address prefix. The ranges of the block are
// sorted, and do not overlap.
func within(addresses []string, block []netip.Prefix) (found []netip.Prefix) {
	for _, addr := range Addrs(addresses) {
		if blockContains(block, addr) {
			found = append(found, netip.PrefixFrom(addr, addr.BitLen()))
		}
	}
	return found
}

func compareStart(prefix netip.Prefix, addr netip.Addr) int { return prefix.Addr().Compare(addr) }

// blockContains takes ranges that are sorted, and do not overlap.
func blockContains(block []netip.Prefix, addr netip.Addr) bool {
	next, startsThere := slices.BinarySearchFunc(block, addr, compareStart)
	return startsThere || next > 0 && block[next-1].Contains(addr)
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
