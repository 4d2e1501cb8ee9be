//! An earlier run, and what it is to the new one.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::candidates::{add_chosen, add_unlisted_winners, add_winners};
use super::evidence::lack_of_overlap;
use super::hints::hints;
use super::likeness::differences;
use crate::conclude::Summary;
use crate::config::Sweep;
use crate::config::comparable::{adopt_fleets, adopt_prompts, check_comparable};
use crate::store::{Folder, Header, Run};

#[derive(Clone, Copy)]
pub enum Relation {
    /// `search.warm-start`: its rates are where the searches begin.
    Hint,
    /// `--compare-to`: its winners are measured again, and a drop of this share counts.
    Reference(f64),
    /// `--extend`: its trials count as this run's.
    Evidence,
}

pub struct Earlier {
    run: Run,
    relation: Relation,
}

impl Relation {
    fn option(self) -> &'static str {
        match self {
            Relation::Hint => "starting cold, because search.warm-start cannot be used",
            Relation::Reference(_) => "--compare-to",
            Relation::Evidence => "--extend",
        }
    }
}

impl Earlier {
    /// Reads the run that the sweep warm-starts from and the `others`, and changes the sweep as they need before it is prepared.
    pub fn read_all(sweep: &mut Sweep, others: &[(&Path, Relation)]) -> Result<Vec<Earlier>> {
        let read = |dir: &Path, relation: Relation| {
            let run = match relation {
                Relation::Reference(_) => Run::read_whole(Folder::at(dir)),
                _ => Run::read(Folder::at(dir)),
            };
            run.map(|run| Earlier { run, relation })
                .context(relation.option())
        };
        let mut all = Vec::new();
        match sweep
            .warm_start
            .as_ref()
            .map(|dir| read(dir, Relation::Hint))
        {
            Some(Err(error)) => sweep.warnings.push(format!("{error:#}")),
            found => all.extend(found.transpose()?),
        }
        for &(dir, relation) in others {
            let earlier = read(dir, relation)?;
            if let Relation::Reference(_) = relation {
                add_unlisted_winners(sweep, &earlier.run);
            }
            adopt_prompts(earlier.run.sweep(), sweep);
            all.push(earlier);
        }
        Ok(all)
    }

    /// Once the sweep has been fitted to the GPUs. `gpu_model` is this machine's, where servers run on it.
    pub fn hand_on(&self, header: &mut Header, gpu_model: Option<&str>) -> Result<()> {
        let (old, sweep, option) = (&self.run, &mut header.sweep, self.relation.option());
        if let Relation::Reference(_) = self.relation {
            adopt_fleets(old.sweep(), sweep);
        }
        let (mut obstacles, dir) = (
            differences(old, sweep, gpu_model),
            old.folder.path.display(),
        );
        let is_comparable = check_comparable(old.sweep(), sweep);
        let is_alike = obstacles.is_empty() && is_comparable.is_ok();
        // The folder may be `latest`, which this run is about to move.
        let path = || old.folder.path.canonicalize().context(option);
        match self.relation {
            Relation::Hint => {
                add_winners(sweep, old);
                header.hints = hints(sweep, old, is_alike, None);
                let none =
                    || format!("{option}: {dir} has no result for any candidate of this sweep");
                sweep.warnings.extend(header.hints.is_empty().then(none));
            }
            Relation::Reference(threshold) => {
                is_comparable?;
                ensure!(
                    Summary::of(old).has_winner(),
                    "{option}: {dir} has no winner, so every night would pass; choose another reference"
                );
                // The verdict is about the reference's winner, so that one is measured whatever the strategy.
                add_winners(sweep, old);
                for won in hints(sweep, old, is_alike, Some(threshold))
                    .into_iter()
                    .filter(|it| it.won)
                {
                    let mut known = header.hints.iter_mut();
                    match known
                        .find(|it| (it.candidate, it.workload) == (won.candidate, won.workload))
                    {
                        Some(hint) => (hint.won, hint.gate) = (true, won.gate),
                        None => header.hints.push(won),
                    }
                }
                header.reference = Some((path()?, threshold));
            }
            Relation::Evidence => {
                if obstacles.is_empty() {
                    add_chosen(sweep, old);
                    obstacles.extend(lack_of_overlap(old, sweep));
                }
                match obstacles.join("; ") {
                    why if why.is_empty() => header.extends = Some(path()?),
                    why => sweep.warnings.push(format!(
                        "nothing carries over from {dir}, so all is measured: {why}"
                    )),
                }
            }
        }
        Ok(())
    }
}
