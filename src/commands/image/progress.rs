//! A bar for each layer that is under way, if stderr is a terminal.

use std::collections::HashMap;
use std::sync::Mutex;

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use plyfs_image_store::Progress;

#[derive(Default)]
pub(crate) struct Bars {
    screen: MultiProgress,
    by_layer: Mutex<HashMap<usize, ProgressBar>>,
}

impl Bars {
    pub(crate) fn show(&self, progress: Progress) {
        let Ok(mut bars) = self.by_layer.lock() else { return };
        if !progress.ended {
            let bar = bars.entry(progress.layer).or_insert_with(|| self.add(progress));
            bar.set_position(progress.done);
        } else if let Some(bar) = bars.remove(&progress.layer) {
            bar.finish_and_clear();
            self.screen.remove(&bar);
        }
    }

    fn add(&self, Progress { layer, step, total, .. }: Progress) -> ProgressBar {
        let template = match total {
            Some(_) => "{prefix:18} {wide_bar} {bytes:>11} of {total_bytes:11} {bytes_per_sec:>13}",
            None => "{prefix:18} {bytes:>11} {bytes_per_sec:>13}",
        };
        let style = ProgressStyle::with_template(template).expect("the templates are fixed");
        let bar = self.screen.add(total.map_or_else(ProgressBar::no_length, ProgressBar::new));
        bar.with_style(style).with_prefix(format!("{step} layer {layer}"))
    }
}
