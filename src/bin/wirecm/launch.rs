//! `wirecm run` and `wirecm env`: the environment in which a program uses wirecm.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::{env, fmt, io};

use serde::Serialize;
use wirecm::ibv::Choice;
use wirecm::settings::{BackendChoice, Faults, Settings};
use wirecm::wire::pcapng;

use crate::installation::Installation;
use crate::options::Options;
use crate::output::{Doing, Failure, Result};

/// The statuses that shells give.
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

/// Becomes the program. It returns only if that fails.
pub fn run(options: &Options, program: &[OsString]) -> Result<ExitCode> {
    let settings = options.apply()?;
    let loader = loader_variables(&settings)?;
    if settings.capture.is_some() || settings.faults != Faults::default() {
        if Choice::of(settings.backend) == Choice::Kernel {
            return Err(Failure::usage(
                "capture and faults need built-in devices: add --backend soft",
            ));
        }
        if let Some(path) = settings.capture.filter(|_| options.asks_for_capture()) {
            start_afresh(&path).doing(format!("write {}", path.display()))?;
        }
    }
    let error = Command::new(&program[0]).args(&program[1..]).envs(loader).exec();
    Err(Failure {
        status: if error.kind() == io::ErrorKind::NotFound { NOT_FOUND } else { NOT_EXECUTABLE },
        message: format!("cannot run {}: {error}", program[0].display()),
    })
}

/// Empties a capture, unless a running process is writing it: then this program joins in.
/// Anything else at that path is left alone.
fn start_afresh(path: &Path) -> io::Result<()> {
    let file = File::options().read(true).append(true).create(true).open(path)?;
    let preamble = pcapng::preamble();
    let mut found = vec![0; preamble.len()];
    let is_capture = file.metadata()?.is_file()
        && file.read_at(&mut found, 0).map(|len| preamble.starts_with(&found[..len]))?;
    if !is_capture {
        return Err(io::Error::other("it exists, and is not a capture of wirecm's"));
    }
    if file.try_lock().is_ok() { file.set_len(0) } else { Ok(()) }
}

/// `LD_PRELOAD` puts wirecm first in any link order, and `LD_LIBRARY_PATH` serves `dlopen`.
fn loader_variables(settings: &Settings) -> Result<[(&'static str, OsString); 2]> {
    let Installation { directory, library, view } = Installation::find()?;
    if directory.to_string_lossy().contains([' ', ':', ';']) {
        let directory = directory.display();
        return Err(Failure::new(format!(
            "the loader cannot preload from {directory}: its name has a space, ':' or ';'"
        )));
    }
    let view = view.filter(|_| settings.backend != BackendChoice::Kernel);
    let mut preloads = inherited("LD_PRELOAD");
    // Those of the caller stay in front: a sanitizer's runtime must.
    preloads.retain(|path| *path != library && Some(path) != view.as_ref());
    preloads.extend([library].into_iter().chain(view));
    let mut directories = inherited("LD_LIBRARY_PATH");
    directories.retain(|path| *path != directory);
    directories.insert(0, directory);
    Ok([
        ("LD_PRELOAD", env::join_paths(preloads).doing("set LD_PRELOAD")?),
        ("LD_LIBRARY_PATH", env::join_paths(directories).doing("set LD_LIBRARY_PATH")?),
    ])
}

fn inherited(variable: &str) -> Vec<std::path::PathBuf> {
    let list = env::var_os(variable).filter(|list| !list.is_empty());
    list.iter().flat_map(env::split_paths).collect()
}

#[derive(Clone, Copy)]
pub enum Syntax {
    Shell,
    Dockerfile,
}

#[derive(Serialize)]
#[serde(transparent)]
pub struct Environment {
    variables: BTreeMap<&'static str, String>,
    #[serde(skip)]
    syntax: Syntax,
}

impl Environment {
    pub fn new(options: &Options, syntax: Syntax) -> Result<Self> {
        let loader = loader_variables(&options.apply()?)?;
        let variables = options.variables()?.into_iter().chain(loader).map(|(name, value)| {
            let text = value.into_string().ok().filter(|text| !text.contains('\n'));
            Ok((
                name,
                text.ok_or_else(|| Failure::usage(format!("{name} is not a line of UTF-8")))?,
            ))
        });
        Ok(Self { variables: variables.collect::<Result<_>>()?, syntax })
    }
}

impl fmt::Display for Environment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.variables.iter().try_for_each(|(name, value)| match self.syntax {
            Syntax::Shell => writeln!(f, "export {name}='{}'", value.replace('\'', r"'\''")),
            Syntax::Dockerfile => {
                let value = value.replace('\\', r"\\").replace('"', "\\\"").replace('$', r"\$");
                writeln!(f, "ENV {name}=\"{value}\"")
            }
        })
    }
}
