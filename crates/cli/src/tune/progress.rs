//! Shows how far tuning has come: a bar on a terminal, or else a line for each collective.

use std::fs::File;
use std::io::{self, Write};

use console::Term;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

use crate::ranks;

const WIDTH: usize = 30;

pub struct Progress {
    bar: ProgressBar,
    in_lines: bool,
}

impl Progress {
    pub fn new(cells: usize, shown: bool) -> Self {
        // Launchers forward whole lines, so a bar has to go to the terminal itself.
        let open = || File::options().read(true).write(true).open("/dev/tty").ok();
        let terminal =
            (shown && ranks::has_terminal()).then(|| Some(Term::read_write_pair(open()?, open()?)));
        let target =
            terminal.flatten().map_or_else(ProgressDrawTarget::hidden, |it| ProgressDrawTarget::term(it, 5));
        let style = ProgressStyle::with_template(&format!("[{{bar:{WIDTH}}}] {{percent:>3}}% {{msg}}"));
        let bar = ProgressBar::with_draw_target(Some(cells as u64), target)
            .with_style(style.expect("the template is valid").progress_chars("#-"))
            .with_finish(ProgressFinish::AndClear);
        Self { in_lines: shown && bar.is_hidden(), bar }
    }

    pub fn begin(&self, name: &'static str) {
        self.bar.set_message(name);
        if self.in_lines {
            let percent = (100 * self.bar.position() / self.bar.length().unwrap_or(1)) as usize;
            let done = "#".repeat(percent * WIDTH / 100);
            let _ = writeln!(io::stderr(), "[{done:-<WIDTH$}] {percent:3}% {name}");
        }
    }

    pub fn advance(&self) {
        self.bar.inc(1);
    }
}
