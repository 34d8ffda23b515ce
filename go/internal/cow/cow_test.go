package cow

import (
	"maps"
	"math/rand/v2"
	"testing"
)

func TestEveryCopyKeepsItsEntries(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	var m Map[int, int]
	var now Epoch
	plain := map[int]int{}
	var copies []Map[int, int]
	var expected []map[int]int
	for step := range 10_000 {
		if key := random.IntN(2_000); random.IntN(4) == 0 {
			m.Delete(now, key)
			delete(plain, key)
		} else {
			m.Set(now, key, step)
			plain[key] = step
		}
		if random.IntN(100) == 0 {
			copies, expected = append(copies, m), append(expected, maps.Clone(plain))
			now++
		}
	}
	if len(m.shards) < 8 {
		t.Errorf("the map has only %d shards", len(m.shards))
	}
	for i, each := range copies {
		if each.Len() != len(expected[i]) || !maps.Equal(maps.Collect(each.All()), expected[i]) {
			t.Fatalf("copy %d has changed", i)
		}
		for key := range 2_000 {
			if each.Get(key) != expected[i][key] {
				t.Fatalf("copy %d has %d for %d", i, each.Get(key), key)
			}
		}
	}
}
