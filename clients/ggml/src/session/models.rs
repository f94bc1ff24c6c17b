//! Which models the daemon has been given.
//!
//! ggml has no notion of a model, and never says that one has been loaded. So a model is all the
//! matrices that have arrived from new files since the last look.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use foldhash::HashSet;
use ork_plugin::TakenModel;

use super::Session;
use super::matrix::Matrix;
use crate::plugin;

#[derive(Default)]
pub struct Models {
    /// The files that the user has been told of. `None` stands for matrices that have no file.
    announced: HashSet<Option<PathBuf>>,
}

impl Session {
    /// Tells the user of a model that has just been taken, and names the session after the largest.
    pub fn announce_new_model(&mut self) {
        self.leave_parent();
        let Some(sent) = self.weights.sent_if_changed() else { return };
        let mut by_file = BTreeMap::<Option<&Path>, Vec<&Matrix>>::new();
        for matrix in sent {
            by_file.entry(matrix.origin.as_ref().map(|it| it.path())).or_default().push(matrix);
        }
        // Beside a model from a file, matrices without one are small tables of the program's.
        if by_file.len() > 1 {
            by_file.remove(&None);
        }
        let bytes =
            |matrices: &[&Matrix]| matrices.iter().map(|it| it.addresses.len()).sum::<usize>();
        let largest = by_file.iter().max_by_key(|(_, matrices)| bytes(matrices));
        if let Some(name) = largest.and_then(|(&path, _)| file_name(path)) {
            self.link.name_after(&name);
        }
        by_file.retain(|path, _| self.models.announced.insert(path.map(Path::to_owned)));
        let Some(&first_path) = by_file.keys().next() else { return };
        let matrices = Vec::from_iter(by_file.values().flatten().copied());
        let file_bytes = |matrices: &Vec<&Matrix>| matrices[0].origin.as_ref()?.file_bytes();
        let model = TakenModel {
            name: file_name(first_path),
            matrices: matrices.iter().map(|matrix| matrix.packed[0].1.spec()).collect(),
            bytes: bytes(&matrices),
            whole_bytes: by_file.values().map(file_bytes).sum(),
        };
        self.link.announce(&model, plugin().settings.route);
    }
}

fn file_name(path: Option<&Path>) -> Option<String> {
    Some(path?.file_name()?.to_string_lossy().into_owned())
}
