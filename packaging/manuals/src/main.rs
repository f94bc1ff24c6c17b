//! Writes man pages and completions into a `share` folder.
//!
//! It compiles the two argument definitions alone, so a cross build needs no native daemon.

#[allow(dead_code, reason = "the arguments are described, not read")]
#[path = "../../../src/bin/ork-client/args.rs"]
mod client;
#[allow(dead_code, reason = "the arguments are described, not read")]
#[path = "../../../src/bin/ork-daemon/args.rs"]
mod daemon;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;

const DAEMON_FILES: &str = r#".SH FILES
.TP
/etc/ork/ork.toml
The configuration, with every key explained.
.TP
/run/ork/ork.sock
The socket, which members of the group \fBork\fR may use.
.SH "SEE ALSO"
\fBork\-client\fR(1), and the manual in /usr/share/doc/ork
"#;

fn main() -> Result<()> {
    let share = PathBuf::from(std::env::args_os().nth(1).context("usage: ork-manuals FOLDER")?);
    let programs =
        [(client::Cli::command(), "1", ""), (daemon::Args::command(), "8", DAEMON_FILES)];
    for (command, section, appendix) in programs {
        write_completions(&share, command.clone())?;
        let mut command = command.disable_help_subcommand(true);
        command.build();
        for page in command.get_subcommands().chain([&command]) {
            let source = concat!("Ork ", env!("CARGO_PKG_VERSION"));
            let (man, mut text) =
                (Man::new(page.clone()).section(section).source(source), Vec::new());
            man.render(&mut text)?;
            text.extend(appendix.as_bytes());
            write(&share.join(format!("man/man{section}")).join(man.get_filename()), &text)?;
        }
    }
    Ok(())
}

fn write_completions(share: &Path, mut command: Command) -> Result<()> {
    let name = command.get_name().to_owned();
    for (shell, path) in [
        (Shell::Bash, format!("bash-completion/completions/{name}")),
        (Shell::Fish, format!("fish/vendor_completions.d/{name}.fish")),
        (Shell::Zsh, format!("zsh/site-functions/_{name}")),
    ] {
        let mut text = Vec::new();
        clap_complete::generate(shell, &mut command, &name, &mut text);
        write(&share.join(path), &text)?;
    }
    Ok(())
}

fn write(path: &Path, text: &[u8]) -> Result<()> {
    let folder = path.parent().map_or(Ok(()), fs::create_dir_all);
    folder.and_then(|()| fs::write(path, text)).with_context(|| path.display().to_string())
}
