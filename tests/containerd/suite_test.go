// Runs containerd's own snapshotter tests against `plyfs snapshotter`, which $PLYFS names.
package containerd

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	api "github.com/containerd/containerd/api/services/snapshots/v1"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/containerd/v2/core/snapshots/proxy"
	"github.com/containerd/containerd/v2/core/snapshots/testsuite"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
)

// connect gives the client that containerd uses for a proxy plugin. Calls wait for the socket.
func connect(socket string) (snapshots.Snapshotter, error) {
	connection, err := grpc.NewClient("unix://"+socket,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 20 * time.Millisecond, Multiplier: 1, MaxDelay: time.Second},
			MinConnectTimeout: 10 * time.Second,
		}),
		grpc.WithDefaultCallOptions(grpc.WaitForReady(true)))
	if err != nil {
		return nil, err
	}
	return proxy.NewSnapshotter(api.NewSnapshotsClient(connection), "plyfs"), nil
}

func startPlyfs(_ context.Context, root string) (snapshots.Snapshotter, func() error, error) {
	socket := filepath.Join(root, "socket")
	server := exec.Command(os.Getenv("PLYFS"), "snapshotter", "--socket", socket, "--store", filepath.Join(root, "store"))
	server.Stderr = os.Stderr
	if err := server.Start(); err != nil {
		return nil, nil, err
	}
	stop := func() error {
		if err := server.Process.Signal(syscall.SIGTERM); err != nil {
			return err
		}
		return server.Wait()
	}
	client, err := connect(socket)
	return client, stop, err
}

// Under any name but those of its own overlay snapshotters, the suite also renames a lower folder.
func TestSuite(t *testing.T) {
	testsuite.SnapshotterSuite(t, "plyfs", startPlyfs)
}
