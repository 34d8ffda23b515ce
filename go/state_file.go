package ksr

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"example.com/ksr/internal/saved"
)

const (
	fileSignature = "ksr saved state "
	fileHeader    = fileSignature + "1\n"
)

// A stateFile is the absolute path of the file in which a view keeps its state. proto/ksr/saved/saved.proto describes
// the format.
type stateFile string

// openStateFile refuses a path that could never be saved to, and removes what saves that were cut short have left behind.
func openStateFile(path string) (stateFile, error) {
	absolute, err := filepath.Abs(path)
	if err != nil {
		return "", fmt.Errorf("cannot keep the state in %q: %w", path, err)
	} else if found, err := os.Stat(absolute); err == nil && !found.Mode().IsRegular() || strings.HasSuffix(path, "/") {
		return "", fmt.Errorf("cannot keep the state in %q: it is not a regular file; give a file's path", path)
	}
	file := stateFile(absolute)
	entries, err := os.ReadDir(file.folder())
	if err != nil {
		return "", fmt.Errorf("cannot keep the state in %q: %w; check its folder", path, err)
	}
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), file.temporaryPrefix()) {
			_ = os.Remove(filepath.Join(file.folder(), entry.Name()))
		}
	}
	return file, nil
}

func (f stateFile) folder() string { return filepath.Dir(string(f)) }

// A save goes to a file whose name starts with temporaryPrefix, which then replaces the state's file.
func (f stateFile) temporaryPrefix() string { return filepath.Base(string(f)) + ".saving-" }

// read returns nil if there is no file. An error says why the file is of no use to this scope.
func (f stateFile) read(scope []string) (*saved.State, error) {
	contents, err := f.readIfOurs()
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, fmt.Errorf("it cannot be read: %w", err)
	} else if len(contents) == len(fileHeader) && string(contents) != fileHeader && bytes.HasPrefix(contents, []byte(fileSignature)) {
		return nil, errors.New("it has the format of a later release")
	}
	state := &saved.State{}
	end := len(contents) - sha256.Size
	isWhole := end >= len(fileHeader) && sha256.Sum256(contents[:end]) == [sha256.Size]byte(contents[end:])
	if !isWhole || proto.Unmarshal(contents[len(fileHeader):end], state) != nil || state.Revision <= 0 {
		return nil, errors.New("it is damaged, or is no saved state")
	} else if !slices.Equal(state.Scope, scope) {
		return nil, errors.New("it is from a view of another cluster, node or kind")
	}
	return state, nil
}

// readIfOurs reads only the start of any other file, which may be huge.
func (f stateFile) readIfOurs() ([]byte, error) {
	file, err := os.Open(string(f))
	if err != nil {
		return nil, err
	}
	defer file.Close()
	header, err := io.ReadAll(io.LimitReader(file, int64(len(fileHeader))))
	if err != nil || string(header) != fileHeader {
		return header, err
	}
	return io.ReadAll(io.MultiReader(bytes.NewReader(header), file))
}

// setAside renames the file, so that the next save does not destroy what someone else may have written. It returns the
// file's path afterwards.
func (f stateFile) setAside() string {
	if other := string(f) + ".ignored"; os.Rename(string(f), other) == nil {
		return other
	}
	return string(f)
}

// write replaces the file atomically, and returns its size.
func (f stateFile) write(state *saved.State) (int, error) {
	contents, err := proto.MarshalOptions{}.MarshalAppend([]byte(fileHeader), state)
	if err != nil {
		return 0, err
	}
	hash := sha256.Sum256(contents)
	temporary, err := os.CreateTemp(f.folder(), f.temporaryPrefix()+"*")
	if err != nil {
		return 0, err
	}
	defer os.Remove(temporary.Name())
	size, err := temporary.Write(append(contents, hash[:]...))
	if err := errors.Join(err, temporary.Sync(), temporary.Close()); err != nil {
		return 0, err
	}
	return size, os.Rename(temporary.Name(), string(f))
}
