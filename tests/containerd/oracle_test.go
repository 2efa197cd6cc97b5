package containerd

import (
	"context"
	"fmt"
	"math/rand"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	api "github.com/containerd/containerd/api/services/snapshots/v1"
	"github.com/containerd/containerd/v2/contrib/snapshotservice"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/containerd/v2/plugins/snapshots/overlay"
	"github.com/containerd/errdefs"
	"google.golang.org/grpc"
)

// pair starts plyfs, and containerd's overlayfs snapshotter behind a socket of its own.
func pair(t *testing.T) (ours, theirs snapshots.Snapshotter) {
	must := func(err error) {
		if err != nil {
			t.Fatal(err)
		}
	}
	ours, stop, err := startPlyfs(t.Context(), t.TempDir())
	must(err)
	t.Cleanup(func() { must(stop()) })
	root := t.TempDir()
	backend, err := overlay.NewSnapshotter(root)
	must(err)
	listener, err := net.Listen("unix", filepath.Join(root, "socket"))
	must(err)
	server := grpc.NewServer()
	api.RegisterSnapshotsServer(server, snapshotservice.FromSnapshotter(backend))
	go server.Serve(listener)
	t.Cleanup(server.Stop)
	theirs, err = connect(listener.Addr().String())
	must(err)
	// Until its first snapshot, containerd's database answers a listing with an error.
	for _, each := range []snapshots.Snapshotter{ours, theirs} {
		_, err := each.Prepare(t.Context(), "first", "")
		must(err)
	}
	return ours, theirs
}

// shown is all of an answer that does not depend on the time or on the snapshotter's folder.
func shown(value any, err error) string {
	if err != nil {
		return errdefs.Resolve(err).Error()
	}
	switch value := value.(type) {
	case snapshots.Info:
		return fmt.Sprint(value.Kind, " ", value.Name, " on ", value.Parent, " ", value.Labels)
	case []mount.Mount:
		options := strings.Join(value[0].Options, ",")
		return fmt.Sprint(len(value), value[0].Type, strings.Count(options, ":"),
			strings.Contains(options, "upperdir="), strings.Contains(options, "ro,"))
	}
	return fmt.Sprint(value)
}

func listed(ctx context.Context, each snapshots.Snapshotter, filters ...string) string {
	var all []string
	err := each.Walk(ctx, func(_ context.Context, info snapshots.Info) error {
		all = append(all, shown(info, nil))
		return nil
	}, filters...)
	// containerd's service gives a bad filter's error no code, though its snapshotters do.
	if err != nil && (errdefs.IsInvalidArgument(err) || strings.Contains(err.Error(), "invalid argument")) {
		return "bad filter"
	}
	return shown(all, err)
}

func TestRandomCallsGetTheAnswersOfTheOverlayfsSnapshotter(t *testing.T) {
	ours, theirs := pair(t)
	ctx, random := t.Context(), rand.New(rand.NewSource(1))
	pick := func(from ...string) string { return from[random.Intn(len(from))] }
	name := func() string { return pick("a", "b", "c", "d", "e/f g", "é") }
	seen := map[string]bool{}
	for step := range 4000 {
		key, other, parent := name(), name(), pick("", name(), name())
		labels := map[string]string{pick("x", "y.z"): pick("", "1", "2")}
		paths := []string{pick("labels", "labels.x", "labels.y.z", "parent")}[:random.Intn(2)]
		rebase, with, verb := pick("", "", "", parent), snapshots.WithLabels(labels), random.Intn(10)
		// containerd lets a snapshot become its own parent, which nothing could then remove.
		if rebase == other {
			rebase = ""
		}
		call := func(each snapshots.Snapshotter) string {
			switch verb {
			case 0, 1:
				return shown(each.Prepare(ctx, key, parent, with))
			case 2:
				return shown(each.View(ctx, key, parent, with))
			case 3, 4:
				return shown(nil, each.Commit(ctx, other, key, with, snapshots.WithParent(rebase)))
			case 5, 6:
				return shown(nil, each.Remove(ctx, key))
			case 7:
				return shown(each.Mounts(ctx, key))
			case 8:
				return shown(each.Update(ctx, snapshots.Info{Name: key, Labels: labels}, paths...))
			default:
				return shown(nil, each.(snapshots.Cleaner).Cleanup(ctx)) + shown(each.Stat(ctx, key))
			}
		}
		before, expected := listed(ctx, theirs), call(theirs)
		if got := call(ours); got != expected || listed(ctx, ours) != listed(ctx, theirs) {
			t.Fatalf("step %d, call %d (%q %q %q %q %v %v) on %s:\ngot %s and %s\nnot %s and %s", step, verb,
				key, other, parent, rebase, labels, paths, before, got, listed(ctx, ours), expected, listed(ctx, theirs))
		}
		seen[expected] = true
	}
	for _, code := range []error{errdefs.ErrNotFound, errdefs.ErrAlreadyExists, errdefs.ErrInvalidArgument, errdefs.ErrFailedPrecondition} {
		if !seen[code.Error()] {
			t.Errorf("no call gave %v", code)
		}
	}
}

func TestRandomFiltersChooseTheSameSnapshots(t *testing.T) {
	ours, theirs := pair(t)
	ctx, random := t.Context(), rand.New(rand.NewSource(1))
	pick := func(from ...string) string { return from[random.Intn(len(from))] }
	for _, each := range []snapshots.Snapshotter{ours, theirs} {
		labels := snapshots.WithLabels(map[string]string{"a.b/c": "x,y", "a.b": "é\t", "x": "a"})
		if err := each.Commit(ctx, "a", "first", labels); err != nil {
			t.Fatal(err)
		}
		for _, key := range []string{"a/b", "x y", `a"b`} {
			if _, err := each.View(ctx, key, "a"); err != nil {
				t.Fatal(err)
			}
		}
	}
	selector := func() string {
		return pick("name", "parent", "kind", "labels", "labels.x", "labels.a.b", `labels."a.b/c"`, `"name"`, " name", "name.x", "other", "", "a-b") +
			pick("==", "==", "!=", "~=", "~=", "", "=", " ==", "== ", "===") +
			pick("a", "a/b", "view", "committed", `""`, `"x,y"`, `"x y"`, `"a\"b"`, `"\u00e9\t"`, `"\xc3\xa9\011"`, "^a", `/a\/b/`, "|a/|",
				"a.b", "(", "", `"a`, `"\q"`, "x y", "a ", `a"b`, "é", `\w$`)
	}
	answers := map[string]bool{}
	for range 6000 {
		filters := []string{pick(selector(), selector()+","+selector(), selector()+", "+selector()), pick("", selector(), selector())}
		filters = filters[:1+random.Intn(4)/3]
		expected := listed(ctx, theirs, filters...)
		if got := listed(ctx, ours, filters...); got != expected {
			t.Fatalf("%q gives %s, not %s", filters, got, expected)
		}
		answers[expected] = true
	}
	if len(answers) < 8 {
		t.Errorf("too few different answers: %v", answers)
	}
}

func TestUsageIsThatOfTheOverlayfsSnapshotter(t *testing.T) {
	var answers []string
	ours, theirs := pair(t)
	for _, each := range []snapshots.Snapshotter{ours, theirs} {
		mounts, err := each.Mounts(t.Context(), "first")
		if err != nil {
			t.Fatal(err)
		}
		in := func(name string) string { return filepath.Join(mounts[0].Source, name) }
		for _, err := range []error{
			os.Mkdir(in("folder"), 0o755), os.WriteFile(in("folder/file"), make([]byte, 100_000), 0o644),
			os.Link(in("folder/file"), in("link")), os.Symlink("/usr", in("symlink")),
			os.WriteFile(in("sparse"), nil, 0o644), os.Truncate(in("sparse"), 1<<30),
		} {
			if err != nil {
				t.Fatal(err)
			}
		}
		answers = append(answers, shown(each.Usage(t.Context(), "first"))+
			shown(nil, each.Commit(t.Context(), "done", "first"))+
			shown(each.Usage(t.Context(), "done"))+shown(each.Usage(t.Context(), "first")))
	}
	if answers[0] != answers[1] {
		t.Fatalf("got %s, not %s", answers[0], answers[1])
	}
}
