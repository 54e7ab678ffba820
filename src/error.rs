//! The errors that are not stressd's own fault, and the exit codes of the command line.
//!
//! Code returns `anyhow::Result`. An error that holds a [`BadInput`] exits with 2, a [`CannotRun`]
//! or [`Cancelled`] with 3, and any other with 4, so a failure of stressd is never taken for a finding.

/// Bad arguments, config or input file. The message names the place.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadInput(pub String);

/// No driver, GPU or tool. The message says what to install.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct CannotRun(pub String);

/// The work was given up because the run is ending.
#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub struct Cancelled;

/// How a command ends. The order is the precedence over several GPUs: the greatest wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exit {
    Clean,
    CannotRun,
    Findings,
    BadInput,
    Failed,
}

impl Exit {
    pub fn code(self) -> u8 {
        match self {
            Exit::Clean => 0,
            Exit::Findings => 1,
            Exit::BadInput => 2,
            Exit::CannotRun => 3,
            Exit::Failed => 4,
        }
    }

    pub fn of(error: &anyhow::Error) -> Exit {
        if error.is::<BadInput>() {
            Exit::BadInput
        } else if error.is::<CannotRun>() || error.is::<Cancelled>() {
            Exit::CannotRun
        } else {
            Exit::Failed
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn context_does_not_hide_the_kind_of_error() {
        let error = anyhow::Error::new(CannotRun("no driver".into())).context("starting");
        assert_eq!(Exit::of(&error).code(), 3);
        assert_eq!(Exit::of(&anyhow::anyhow!("broken")).code(), 4);
    }

    #[test]
    fn over_several_gpus_the_order_is_4_1_3_0() {
        let mut exits = [Exit::Findings, Exit::Clean, Exit::Failed, Exit::CannotRun];
        exits.sort();
        assert_eq!(exits.map(Exit::code), [0, 3, 1, 4]);
    }
}
