//! The engine, checked in process against a small model of a filesystem. It needs no mount and no
//! privilege.
//!
//! Each case makes random lower layers and random calls. The engine must answer as the model does
//! and show the same tree, also when it is opened again; `diff` must account for the difference; and
//! no lower may change until `apply`. The model itself is checked against the kernel, on a plain
//! folder. A failing case is shrunk and printed.
//!
//! `PROPTEST_CASES` makes a longer run, and `PROPTEST_RNG_SEED` another one.

mod calls;
mod diff;
mod disk;
mod engine;
mod layers;
mod model;
mod permissions;

use std::path::{Path, PathBuf};

use plyfs_overlay::{Config, RedirectDir, StatOverride, is_real_root};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

use calls::{Call, Change, File, Step};
use disk::{Folder, Scratch};
use engine::Client;
use layers::Layer;
use model::{Content, Model, Tree};

fn check<S: Strategy>(seed: u64, cases: S, test: impl Fn(S::Value)) {
    let mut config = ProptestConfig { failure_persistence: None, ..ProptestConfig::default() };
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = 48;
    }
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(seed);
    }
    config.max_shrink_iters = 2000;
    let outcome = TestRunner::new(config).run(&cases, |case| {
        test(case);
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}

/// An engine and a model that get the same calls.
struct Pair {
    config: Config,
    client: Client,
    model: Model,
    /// What the lowers show together, and what each of them holds on disk.
    below: Tree,
    lowers: Vec<Tree>,
}

impl Pair {
    fn new(scratch: &Scratch, layers: &[Layer], options: fn(&mut Config)) -> Self {
        let mut config = scratch.config(layers.len());
        options(&mut config);
        layers.iter().zip(&config.lowers).for_each(|(layer, at)| layers::write(layer, at));
        let (model, lowers) = (Model::over(layers), read_all(&config.lowers));
        Self { client: Client::open(&config), below: model.tree(), config, model, lowers }
    }

    fn compare(&self) {
        model::assert_same(&self.client.tree(), &self.model.tree());
        model::assert_same(&self.client.open_files(), &self.model.open_files());
        assert_eq!(read_all(&self.config.lowers), self.lowers, "a lower layer has changed");
    }

    fn reopen(mut self) -> Self {
        self.model.close_all();
        drop(self.client);
        Self { client: Client::open(&self.config), ..self }
    }

    fn apply(mut self) -> Self {
        self.compare();
        let listed = self.client.changes();
        assert_eq!(self.client.overlay.apply().unwrap(), listed);
        assert_eq!(self.client.changes(), []);
        self.model.forget_directory_times();
        if !self.config.index && self.model.split_hard_links() {
            self = self.reopen();
        }
        self.lowers[0] = disk::tree(&self.config.lowers[0]);
        self.below = self.model.tree();
        let mut lowers_alone = self.config.clone();
        (lowers_alone.upper, lowers_alone.work) = (None, None);
        model::assert_same(&Client::open(&lowers_alone).tree(), &self.below);
        self
    }

    fn call(&mut self, call: Call) {
        println!("{call:?}");
        assert_eq!(self.client.run(&call), self.model.run(&call), "{call:?}");
    }

    fn take(mut self, step: &Step) -> Self {
        if !matches!(step, Step::Call(_)) {
            println!("{step:?}");
        }
        match step {
            Step::Call(call) => {
                if let Some(call) = self.model.choose(call) {
                    self.call(call);
                }
            }
            Step::Compare => self.compare(),
            Step::Forget => self.client.forget_names(),
            Step::Diff => diff::check(&self.client.changes(), &self.below, &self.model.tree()),
            Step::Reopen => return self.reopen(),
            Step::Apply => return self.apply(),
        }
        self
    }
}

fn read_all(folders: &[PathBuf]) -> Vec<Tree> {
    folders.iter().map(|folder| disk::tree(folder)).collect()
}

fn follows_the_model(seed: u64, options: fn(&mut Config)) {
    use Step::{Apply, Compare, Diff, Reopen};
    check(seed, (vec(layers::any_layer(), 1..=3), calls::any_steps()), |(layers, steps)| {
        println!("--- a new case");
        let scratch = Scratch::new();
        let steps = steps.iter().chain(&[Compare, Diff, Reopen, Apply, Compare]);
        steps.fold(Pair::new(&scratch, &layers, options), Pair::take);
    });
}

fn with_metacopy_on(config: &mut Config) {
    (config.metacopy, config.redirect_dir) = (true, Some(RedirectDir::On));
}

#[test]
fn by_default() {
    follows_the_model(1, |_| {});
}

#[test]
fn with_redirects() {
    follows_the_model(2, |config| config.redirect_dir = Some(RedirectDir::On));
}

#[test]
fn with_metacopy() {
    follows_the_model(3, with_metacopy_on);
}

#[test]
fn with_index() {
    follows_the_model(4, |config| config.index = true);
}

#[test]
fn with_stored_modes() {
    follows_the_model(5, |config| config.stat_override = Some(StatOverride::Containers));
}

/// A filesystem gives a deleted file's number to a new one when it likes. A link does so at once.
#[test]
fn a_new_file_is_not_taken_for_a_removed_one_whose_number_it_has() {
    let scratch = Scratch::new();
    let mut config = scratch.config(1);
    config.index = true;
    let [old, spare, new] = ["a", "../spare", "b"].map(|name| config.lowers[0].join(name));
    disk::create(&old, &Content::File(b"data".into()), 0o644).unwrap();
    std::fs::hard_link(&old, &spare).unwrap();
    let mut client = Client::open(&config);
    let truncate = Call::Change(File::Open(0), Change::Truncate(0));
    for call in [Call::Open("a".into()), truncate, Call::Unlink("a".into())] {
        client.run(&call).unwrap();
    }
    std::fs::hard_link(spare, new).unwrap();
    client.overlay.refresh().unwrap();
    assert_eq!(client.tree()[Path::new("b")].content, Content::File(b"data".into()));
}

#[test]
fn the_model_follows_the_kernel() {
    check(6, calls::any_steps(), |steps| {
        let scratch = Scratch::new();
        let mut folder = Folder::new(scratch.config(1).lowers.remove(0));
        let mut model = Model::over(&[]);
        model.keeps_setid = is_real_root();
        for step in &steps {
            let Step::Call(call) = step else { continue };
            let Some(call) = model.choose(call) else { continue };
            assert_eq!(folder.run(&call), model.run(&call), "{call:?}");
        }
        model::assert_same(&disk::tree(&folder.root), &model.tree());
    });
}
