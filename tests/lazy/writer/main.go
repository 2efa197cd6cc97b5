// Command writer compresses a tar with the libraries of stargz-snapshotter or containers/storage,
// and prints the annotations that a manifest gives such a layer.
//
// Usage: writer FORMAT TAR BLOB
package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"os"

	"github.com/containerd/stargz-snapshotter/estargz"
	"github.com/containerd/stargz-snapshotter/estargz/zstdchunked"
	"github.com/klauspost/compress/zstd"
	"go.podman.io/storage/pkg/chunked/compressor"
)

type zstdCompression struct {
	*zstdchunked.Compressor
	*zstdchunked.Decompressor
}

func withStargz(tar []byte, blob io.Writer, notes map[string]string, options ...estargz.Option) error {
	source := io.NewSectionReader(bytes.NewReader(tar), 0, int64(len(tar)))
	built, err := estargz.Build(source, append(options, estargz.WithCompressionLevel(1))...)
	if err != nil {
		return err
	}
	if _, err := io.Copy(blob, built); err != nil {
		return err
	}
	notes[estargz.TOCJSONDigestAnnotation] = built.TOCDigest().String()
	return built.Close()
}

func withStorage(tar []byte, blob io.Writer, notes map[string]string) error {
	writer, err := compressor.ZstdCompressor(blob, notes, nil)
	if err != nil {
		return err
	}
	if _, err := writer.Write(tar); err != nil {
		return err
	}
	return writer.Close()
}

func write(format string, tar []byte, blob io.Writer, notes map[string]string) error {
	switch format {
	case "estargz":
		return withStargz(tar, blob, notes)
	case "estargz-shared":
		// Small files share a gzip member, large ones have many, and some go first.
		var missing []string
		first := []string{"usr/bin/python3.11", "usr/bin/dash", "opt/links/second"}
		return withStargz(tar, blob, notes, estargz.WithMinChunkSize(50_000), estargz.WithChunkSize(70_001),
			estargz.WithPrioritizedFiles(first), estargz.WithAllowPrioritizeNotFound(&missing))
	case "estargz-zstd":
		compressor := &zstdchunked.Compressor{CompressionLevel: zstd.SpeedFastest, Metadata: notes}
		compression := zstdCompression{compressor, &zstdchunked.Decompressor{}}
		return withStargz(tar, blob, notes, estargz.WithCompression(compression))
	case "zstd-chunked":
		return withStorage(tar, blob, notes)
	}
	return fmt.Errorf("there is no format %q", format)
}

func main() {
	if len(os.Args) != 4 {
		log.Fatal("usage: writer FORMAT TAR BLOB")
	}
	tar, err := os.ReadFile(os.Args[2])
	if err != nil {
		log.Fatal(err)
	}
	var blob bytes.Buffer
	notes := map[string]string{}
	if err := write(os.Args[1], tar, &blob, notes); err != nil {
		log.Fatal(err)
	}
	if err := os.WriteFile(os.Args[3], blob.Bytes(), 0o644); err != nil {
		log.Fatal(err)
	}
	if err := json.NewEncoder(os.Stdout).Encode(notes); err != nil {
		log.Fatal(err)
	}
}
