//! Has plyfs, the kernel and umoci read the same OCI images, and compares what they show.

mod compare;
mod generate;
mod layout;
mod tar_writer;
mod tree;

use std::io::Write;
use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;

/// Compares plyfs's reading of OCI images with the kernel's and umoci's
#[derive(Parser)]
#[command(after_help = "Example: plyfs-images compare --plyfs target/debug/plyfs --random 10")]
enum Cli {
    /// Import images and compare the three readers; needs root and a private mount namespace
    #[command(after_help = "Example: plyfs-images compare --plyfs target/debug/plyfs oci:python")]
    Compare(compare::Suite),
    /// Print all that is compared of a folder, one line for each entry
    #[command(after_help = "Example: diff <(plyfs-images tree one) <(plyfs-images tree other)")]
    Tree {
        /// The root of the tree
        folder: PathBuf,
    },
    /// Write a random image as an OCI layout with the tag `random`
    #[command(after_help = "Example: plyfs-images generate --seed 7 --layers 40 oci")]
    Generate {
        /// The same seed gives the same bytes
        #[arg(long, default_value_t = 1)]
        seed: u64,
        /// How many layers the image has
        #[arg(long, default_value_t = 5)]
        layers: usize,
        /// The most entries in a layer
        #[arg(long, default_value_t = generate::ENTRIES)]
        entries: usize,
        /// The folder to write to
        layout: PathBuf,
    },
}

fn main() -> Result<()> {
    match Cli::parse() {
        Cli::Compare(suite) => suite.run(),
        Cli::Tree { folder } => {
            Ok(std::io::stdout().write_all(tree::Tree::read(&folder)?.to_string().as_bytes())?)
        }
        Cli::Generate { seed, layers, entries, layout } => {
            layout::write(&layout, generate::TAG, &generate::layers(seed, layers, entries))
        }
    }
}
